"""The progress bar of packing the weights."""

import pytest

from tests.support.engines import engine


@pytest.mark.parametrize("is_on", [True, False])
def test_the_bar_reaches_its_end_unless_vllms_flag_turns_it_off(tiny, capfd, is_on):
    with engine(tiny("llama"), use_tqdm_on_load=is_on, additional_config={"weight_cache_gib": 0}):
        assert ("Packing weights: 100%" in capfd.readouterr().err) == is_on
