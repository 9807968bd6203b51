import pytest
from rank_support import HERE, python

pytest.importorskip("transformers")


def test_models_give_on_1_2_and_4_ranks_what_they_give_with_stock_attention():
    assert python(HERE / "models_on_ranks.py").endswith("[0, 0, 0, 0]\n")
