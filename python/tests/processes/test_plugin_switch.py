"""What the engines' entry points do before they touch an engine."""

import importlib.metadata
import logging
import sys
import types

import pytest

from elastic_buffer import engines

GROUPS = "vllm.platform_plugins", "vllm.general_plugins", "sglang.srt.plugins"


@pytest.mark.parametrize("group", GROUPS)
def test_a_plug_in_is_off_until_the_variable_is_1(group, monkeypatch):
    entry = importlib.metadata.entry_points(group=group)["ebuf"].load()
    monkeypatch.delenv("EBUF_PLUGIN", raising=False)
    assert entry() is None
    monkeypatch.setenv("EBUF_PLUGIN", "0")
    assert entry() is None
    monkeypatch.setenv("EBUF_PLUGIN", "yes")
    with pytest.raises(ValueError, match="EBUF_PLUGIN is 'yes'"):
        entry()


@pytest.mark.parametrize(("version", "warns"), [("0.36.0+cu130", False), ("0.37.0", True)])
def test_an_untested_release_gets_a_warning(version, warns, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(__version__=version))
    with caplog.at_level(logging.WARNING):
        engines.check_version.__wrapped__("vllm")
    assert ("tested with vllm 0.36.0, but this is vllm 0.37.0" in caplog.text) == warns
