-- Functions that log/scripts.py inserts after the first line of each script of a log.
-- KEYS: log, counts, owners, marks (the dedup keys), index_tasks, queue, batches, one staged batch.
-- A script may get only the first ones.
local log, counts, owner_index, dedup_keys, index_tasks, queue, batches, batch = unpack(KEYS)
local MAX_BYTES, MAX_INLINE_OWNERS = 262144, 512

local function format_integer(number) return string.format('%d', number) end

local function get_time()
  local time = redis.call('TIME')
  return time[1] * 1000000 + time[2]
end

-- `bytes` covers the entries after the position `unmeasured`. Version 0.1.0 stored neither field.
local function load_counts()
  local last, appended, bytes, unmeasured = unpack(redis.call('HMGET', counts, 'last', 'appended', 'bytes', 'unmeasured'))
  return {last = tonumber(last or 0), appended = tonumber(appended or 0), bytes = tonumber(bytes or 0),
    unmeasured = tonumber(unmeasured or last or 0)}
end

local function save_counts(state)
  redis.call('HSET', counts, 'last', format_integer(state.last), 'appended', format_integer(state.appended),
    'bytes', format_integer(state.bytes), 'unmeasured', format_integer(state.unmeasured))
end

-- An upper estimate: the allocator rounds up by as much as a quarter, and a sorted set's member takes about 136 bytes.
local function estimate_memory(owners, payload) return math.ceil(1.25 * (#owners + #payload)) + 96 + 17 * #owners end

-- Calls visit(position, owners, dedup_key, payload) for each entry of a range, until it returns true or MAX_BYTES are read.
-- Returns 1 if it stopped before the end of the range, else 0.
local function visit_entries(range_command, from, to, visit)
  local count, total = 1, 0
  while true do
    local entries, before = redis.call(range_command, log, from, to, 'COUNT', count), total
    for _, entry in ipairs(entries) do
      local fields = entry[2]
      total = total + #fields[2] + #fields[6]
      if visit(entry[1]:sub(1, -3), fields[2], fields[4], fields[6]) or total >= MAX_BYTES then return 1 end
    end
    if #entries < count then return 0 end
    from, count = '(' .. entries[count][1], total - before > 16384 * count and 1 or 8
  end
end

-- The buffered arguments of each operation on the owners index. A script must flush them before it returns.
local index_arguments = {ZADD = {}, ZREM = {}}

local function flush_index(operation)
  if #index_arguments[operation] > 0 then redis.call(operation, owner_index, unpack(index_arguments[operation])) end
  index_arguments[operation] = {}
end

-- `operation` is ZADD or ZREM. More than MAX_INLINE_OWNERS owners are queued in `index_tasks` for later scripts.
-- Returns the number of members that were buffered.
local function update_index(operation, position, owners)
  local size, arguments = 8 * MAX_INLINE_OWNERS, index_arguments[operation]
  if #owners > size then
    for offset = 1, #owners, size do
      redis.call('RPUSH', index_tasks, operation .. position .. ':' .. owners:sub(offset, offset + size - 1))
    end
    return 0
  end
  for offset = 1, #owners, 8 do
    if operation == 'ZADD' then arguments[#arguments + 1] = '0' end
    arguments[#arguments + 1] = owners:sub(offset, offset + 7) .. position
  end
  if #arguments >= 1024 then flush_index(operation) end
  return #owners / 8
end

-- Returns whether there was a task.
local function run_index_task()
  local task = redis.call('LPOP', index_tasks)
  if task then
    local separator = task:find(':', 1, true)
    update_index(task:sub(1, 4), task:sub(5, separator - 1), task:sub(separator + 1))
    flush_index(task:sub(1, 4))
  end
  return task ~= false
end

-- A chunk holds the owners, dedup_key and payload of each entry, each after its length.
-- Returns a '1' for each new entry and a '0' for each duplicate, and the log's counts.
local function append_chunk(chunk)
  local call, unpack_entry = redis.call, struct.unpack
  local state, flags, offset = load_counts(), {}, 1
  local position = math.max(state.last, get_time())
  while offset <= #chunk do
    local owners, dedup_key, payload
    owners, dedup_key, payload, offset = unpack_entry('<I4c0I4c0I4c0', chunk, offset)
    local new = dedup_key == '' or call('SADD', dedup_keys, dedup_key) == 1
    if new then
      position = position + 1
      state.last, state.appended = position, state.appended + 1
      state.bytes = state.bytes + estimate_memory(owners, payload)
      local name = format_integer(position)
      call('XADD', log, name, 'o', owners, 'm', dedup_key, 'p', payload, 'n', format_integer(state.appended))
      update_index('ZADD', name, owners)
    end
    flags[#flags + 1] = new and '1' or '0'
  end
  flush_index('ZADD')
  -- A chunk of duplicates writes this too, so that a WAIT after it covers the originals.
  save_counts(state)
  return table.concat(flags), state
end
