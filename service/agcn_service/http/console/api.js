// Requests to the API, with the key that this tab keeps.

class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function fetchJson(path, body) {
  const key = sessionStorage.getItem("key");
  // A header holds bytes, and the service compares UTF-8.
  const keyBytes = key && String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${keyBytes}` }) };
  const response = await fetch(`v1/${path}`, { headers, ...(body && { method: "POST", body: JSON.stringify(body) }) });
  if (response.ok) return response.json();
  const problem = await response.json().catch(() => ({ detail: `The service returned status ${response.status}.` }));
  if (response.status === 401) problem.detail = key ? "That key is not valid." : "";
  throw new ApiError(problem.detail, response.status);
}

/** Resolve to a node's details, to null if the graph lacks it, or to undefined if that cannot be told. */
export async function fetchNode(type, id, edgeCount = 0) {
  if (id == null || /^\.{0,2}$/.test(id)) return undefined; // A URL cannot hold these ids.
  const path = `nodes/${encodeURIComponent(type)}/${encodeURIComponent(id)}?edges=${edgeCount}`;
  return fetchJson(path).catch((error) => (error.status === 404 ? null : undefined));
}
