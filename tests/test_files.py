from llmv_rl.files import JsonlLog


def test_a_kill_at_any_byte_keeps_every_whole_row_and_the_log_goes_on(tmp_path):
    path, whole = tmp_path / "log.jsonl", b'{"n": 0}\n{"n": 1, "text": "\xc3\xa9"}\n'
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        log = JsonlLog(path)
        assert len(list(log.numbered())) == whole[:size].count(b"}")
        log.append([{"n": 9}])
        assert [row["n"] for _, row in log.numbered()] == [*range(whole[:size].count(b"}")), 9]


def test_someone_elses_text_is_damaged_and_not_torn(tmp_path):
    (path := tmp_path / "log.jsonl").write_text("[1]\n" + "[" * 100_000 + "\nmy notes")
    assert list(JsonlLog(path).numbered()) == [(1, None), (2, None), (3, None)]
