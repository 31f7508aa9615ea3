import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agcn
from agcn.testing.service_process import END
from agcn_core.model.time_grid import TimeGrid, detect_time_grid
from agcn_core.timestamps import DAY, HOUR, MINUTE, SECOND
from support.training_config import build_config


@pytest.mark.parametrize(
    ("step", "offset", "expected"),
    [(DAY, 0, (DAY, 0)), (DAY, 16 * HOUR, (DAY, 16 * HOUR)), (HOUR, 0, (HOUR, 0)), (MINUTE, 0, (MINUTE, 0))],
)
def test_detect_time_grid_tolerates_a_few_live_events(step, offset, expected):
    rng = np.random.default_rng(0)
    times = np.append(END + offset + step * rng.integers(1000, size=950), END + rng.integers(DAY, size=50))
    assert detect_time_grid(times) == TimeGrid(step=expected[0], offset=expected[1])
    assert detect_time_grid(END + SECOND * rng.integers(10**6, size=1000)) is None


@given(st.integers(-(10**13), 10**13), st.integers(0, DAY - 1))
def test_align_time_keeps_grid_times_and_ages_other_times(now, offset):
    grid = TimeGrid(step=DAY, offset=offset)
    on_grid = now - now % DAY + offset
    assert (grid.align_time(on_grid), grid.align_time(on_grid + SECOND)) == (on_grid, on_grid + DAY)
    assert grid.align_time(now) == now == on_grid or DAY // 2 <= grid.align_time(now) - now < DAY


@pytest.mark.usefixtures("quick_export")
def test_model_of_a_log_of_dates_scores_as_of_the_next_date(tmp_path):
    rng = np.random.default_rng(0)
    users = rng.integers(200, size=6000)
    log = {
        "user": users,
        "item": (users + rng.geometric(0.3, 6000)) % 50,
        "time": END - DAY * rng.integers(20, size=6000),
    }
    config = build_config(tmp_path, log, training={"epochs": 2})
    agcn.train("s", config=config)
    pairs = pa.table({"source": np.repeat(np.arange(200), 50), "target": np.tile(np.arange(50), 200)})
    scores = agcn.score("s", pairs, config=config)["score"].to_numpy()
    next_day = agcn.score("s", pairs.append_column("at", [np.full(10_000, END + DAY)]), config=config)["score"]
    np.testing.assert_allclose(scores, next_day, rtol=1e-5)
    assert 0.6 < np.median(scores.reshape(200, 50).sum(axis=1)) < 1.5
