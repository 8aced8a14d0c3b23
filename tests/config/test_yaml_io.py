import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrain.config.yaml_io import MAX_BYTES, dump_inline, dump_yaml, parse_yaml, read_yaml
from nntrain.errors import ConfigError

AMBIGUOUS_SCALARS = ["1e-3", "no", "010", "1:30", "null", "~", "", "<<", "2020-13-45", "0o7", ".nan"]
STRINGS_WITH_SYNTAX = ["a: b", "#", " x", "a\x85b"]
string_strategy = st.text(max_size=12) | st.sampled_from(AMBIGUOUS_SCALARS + STRINGS_WITH_SYNTAX)
key_strategy = string_strategy.filter(lambda key: key != "<<")
scalar_strategy = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | string_strategy
tree_strategy = st.recursive(scalar_strategy, lambda child: st.lists(child) | st.dictionaries(key_strategy, child))


def parse_text(text):
    return parse_yaml(text, lambda line_number: f"c.yaml:{line_number}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3e-4", 3e-4),
        ("1E3", 1000.0),
        ("010", 10),
        ("0x10", 16),
        ("true", True),
        ("~", None),
        ("", None),
        ("no", "no"),
        ("1:30", "1:30"),
        ("2020-13-45", "2020-13-45"),
        ("'1'", "1"),
        ("!!str 1", "1"),
    ],
)
def test_scalars_resolve_by_yaml_1_2_core_schema(text, expected):
    actual = parse_text(f"key: {text}").value["key"]
    assert actual == expected
    assert type(actual) is type(expected)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(tree_strategy)
def test_dump_round_trips_through_yaml_1_1_and_1_2(tree):
    expected = {"key": tree}
    text = dump_yaml(expected)
    assert parse_text(text).value == expected
    assert yaml.safe_load(text) == expected
    assert parse_text(f"key: {dump_inline(tree)}").value == expected


def test_dump_keeps_emoji_and_escapes_surrogates():
    assert dump_inline("é😀") == "é😀"
    assert dump_inline("a\udcff.csv") == '"a\\uDCFF.csv"'


def test_parser_records_line_number_of_each_key():
    line_numbers = parse_text("a:\n  b:\n    - 1\n\n    - {c: 2}\n").line_numbers
    assert line_numbers[("a",)] == 1
    assert line_numbers["a", "b"] == 2
    assert line_numbers["a", "b", 1, "c"] == 5


def test_aliases_are_copied_and_merge_keys_are_applied():
    value = parse_text("a: &base {x: 1, y: 2}\nb: *base\nc: {<<: *base, y: 3}").value
    assert value["b"] == value["a"]
    assert value["b"] is not value["a"]
    assert value["c"] == {"x": 1, "y": 3}


EXPONENTIAL_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
NESTED_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(600))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:\n  b: 1\n  b: 2", "c.yaml:3: a.b: duplicate key, first defined on line 2"),
        ("a:\n\tb: 1", "c.yaml:2: .*spaces, not tabs"),
        ("a: [1, 2\nb: 3", "c.yaml:2: .*from line 1"),
        ('a: "C:\\data"', "single quotes"),
        ('é: 1\na: "😀 C:\\Users"', "c.yaml:2: .*single quotes"),
        ('a: "b\\n" c', "check the indentation"),
        ('a: "b', "check the indentation"),
        ("a:\xa0# pasted\n  b: 1", "line 1 contains the Unicode whitespace .*xa0"),
        ("```yaml\na: 1\n```", "remove the Markdown code fences"),
        ("a: 1\n---\nb: 2", "c.yaml:3: a second YAML document"),
        ("a: !!python/object/apply:print [1]", "tag .*python/object/apply:print is not supported"),
        ("a: &a [*a]", "undefined anchor"),
        ("a: 1\nb: \0", "c.yaml:2: .*x00"),
        ("{[1]: 2}", "key must be a scalar"),
        pytest.param("[" * 40 + "]" * 40, "limit of 32 levels", id="depth 40"),
        pytest.param("[" * 100_000, "nest", id="depth 100000"),
        pytest.param(NESTED_ALIASES, "limit of 32 levels", id="nested aliases"),
        pytest.param(EXPONENTIAL_ALIASES, "250,000 values", id="exponential aliases"),
    ],
)
def test_invalid_yaml_error_reports_line_and_cause(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_text(text)


def test_read_yaml_accepts_bom_and_crlf(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_bytes("\ufeff---\r\na: é\r\n---\r\n".encode())
    assert read_yaml(path).value == {"a": "é"}


def test_read_yaml_rejects_non_utf8_file(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_bytes("a: 1\nb: é".encode("cp1252"))
    with pytest.raises(ConfigError, match=r"c\.yaml:2: .*UTF-8"):
        read_yaml(path)


def test_read_yaml_rejects_file_over_size_limit(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_bytes(b"#" * (MAX_BYTES + 1))
    with pytest.raises(ConfigError, match="size limit of 4 MB"):
        read_yaml(path)
