from nntrain.cli.terminal import format_table


def test_table_aligns_wide_characters_without_truncation():
    lines = format_table([["名前", 1234567], ["x" * 200, None], ["a\nb", 0.5]]).splitlines()
    assert lines == ["名前" + " " * 198 + "1,234,567", "x" * 200 + " " * 10 + "-", "a\\nb" + " " * 201 + "0.5000"]
