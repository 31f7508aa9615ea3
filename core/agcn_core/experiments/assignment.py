"""Assigning users to buckets with GrowthBook's version 2 hash, so that any of its SDKs computes the same bucket."""

from collections.abc import Iterable

from agcn_core.config.experiments import Experiment

_FNV_OFFSET_BASIS = 0x811C9DC5
_FNV_PRIME = 0x01000193
_HASH_RESOLUTION = 10_000


def _hash_fnv1a(text: str, state: int = _FNV_OFFSET_BASIS) -> int:
    # JavaScript, whose SDK is the reference, hashes UTF-16 code units.
    units: Iterable[int] = (
        text.encode() if text.isascii() else memoryview(text.encode("utf-16", "surrogatepass")).cast("H")[1:]
    )
    for unit in units:
        state = (state ^ unit) * _FNV_PRIME & 0xFFFFFFFF
    return state


class UserHash:
    """Maps a user id to a value in [0, 1), for one seed."""

    def __init__(self, seed: str) -> None:
        self._state = _hash_fnv1a(seed)

    def __call__(self, user: str) -> float:
        return _hash_fnv1a(str(_hash_fnv1a(user, self._state))) % _HASH_RESOLUTION / _HASH_RESOLUTION


class BucketAssigner:
    """Assigns users to the buckets of one experiment. The seed defaults to the experiment's `name`."""

    def __init__(self, name: str, experiment: Experiment) -> None:
        self.seed = experiment.seed or name
        self._bucket_hash = UserHash(self.seed)
        self._user_range_hash = UserHash(f"users:{experiment.scenario}")
        self._user_range = None if experiment.users == (0, 1) else experiment.users
        self._bucket_ranges: list[tuple[float, float, str]] = []
        start = 0.0
        for bucket, weight in experiment.weights.items():
            # Coverage shortens each range from its end, so a ramp adds users and moves none.
            self._bucket_ranges.append((start, start + experiment.coverage * weight, bucket))
            start += weight

    def includes_user(self, user: str) -> bool:
        """Return whether `user` is in the experiment's `users` range, regardless of its coverage."""
        return self._user_range is None or self._user_range[0] <= self._user_range_hash(user) < self._user_range[1]

    def assign_bucket(self, user: str) -> str | None:
        """Return the name of the bucket of `user`, or None if the `users` range or the coverage excludes the user."""
        if self.includes_user(user):
            hash_value = self._bucket_hash(user)
            for start, end, bucket in self._bucket_ranges:
                if start <= hash_value < end:
                    return bucket
        return None
