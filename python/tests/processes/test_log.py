"""The library's log reaches `logging`."""


def test_a_fallback_to_tcp_is_a_warning(start, tmp_path):
    ranks = start(
        """
        os.environ |= {"EBUF_HOST": f"host{rank}", "EBUF_IB_DEVICES": "none"}
        logging.basicConfig(filename=f"{folder}/{rank}.log", level=logging.DEBUG)
        eb.Buffer(device=device).close()
        """,
        [0, 1],
        2,
    )
    assert [rank.last_words() for rank in ranks] == ["", ""]
    log = (tmp_path / "0.log").read_text()
    assert "WARNING:elastic_buffer:rank 0 reaches ranks [1] over TCP" in log
    assert "DEBUG:elastic_buffer:found a launcher" in log
