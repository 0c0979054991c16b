"""From one good request to many that differ from it in a few places, and so get past the first check."""

from urllib.parse import unquote

from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.core import NOT_SET

# JSON and a URL can carry these, and a schema's generator seldom makes them.
EXTREMES = (-1, 2**63, 10**400, 1e308, 5e-324, float("nan"), "", "\0", "\ud800", "²", "9" * 5000, None)


def generated(operation, count, seed_number):
    """Schemathesis's requests, both those that fit the schema and those that do not."""
    found = []

    @seed(seed_number)
    @settings(
        max_examples=count, database=None, deadline=None, phases=[Phase.generate], suppress_health_check=HealthCheck
    )
    @given(operation.as_strategy(GenerationMode.POSITIVE) | operation.as_strategy(GenerationMode.NEGATIVE))
    def collect(case):
        path = {name: unquote(str(value)) for name, value in case.path_parameters.items()}
        body = None if case.body is NOT_SET else case.body
        found.append({"path": path, "query": case.query, "headers": dict(case.headers), "body": body})

    collect()
    return found


def blended(good, other, random):
    """Mostly with the real ids in its path, or little would get past a 404."""
    shares = dict.fromkeys(good, (0.2, 0.5, 1)) | {"path": (0, 0, 0, 0.5)}
    return {part: _mixed(good[part], other[part], random.choice(shares[part]), random) for part in good}


def _mixed(good, other, share, random):
    """Each part is the other's with the chance `share`."""
    if isinstance(good, dict) and isinstance(other, dict):
        kept = {key: value for key, value in good.items() if key not in other and random.random() > share}
        added = {key: value for key, value in other.items() if key not in good and random.random() < share}
        return kept | added | {key: _mixed(good[key], other[key], share, random) for key in good if key in other}
    if random.random() >= share:
        return good
    if isinstance(good, list) and isinstance(other, list) and share < 1:
        return [_mixed(random.choice(good), item, share, random) for item in other]
    return other


def places(value, place=()):
    """The keys that lead to each single value."""
    if not isinstance(value, dict | list):
        return [place] * (value is not None)
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return [found for key, part in parts for found in places(part, (*place, key))]


def replaced(value, place, new):
    if not place:
        return new
    changed = value.copy()
    changed[place[0]] = replaced(value[place[0]], place[1:], new)
    return changed


def pinned(value, webhook):
    """The engine would resolve and call any URL that it is given."""
    if isinstance(value, dict):
        return {key: webhook if key == "url" else pinned(part, webhook) for key, part in value.items()}
    if isinstance(value, list):
        return [pinned(part, webhook) for part in value]
    return value.decode("latin-1") if isinstance(value, bytes) else value
