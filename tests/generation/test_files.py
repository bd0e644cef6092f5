"""A model's folder, its tokenizer and its chat template. None of this needs a device."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.language import TOKENS, tokenizer, write_files
from vkinfer import InputError, ModelError
from vkinfer.generation.chat import Chat
from vkinfer.generation.folder import Folder
from vkinfer.generation.vocabulary import Vocabulary

MESSAGES = [{"role": "user", "content": "é < {{ 1 }}"}]


def folder_with(path, *models, **files):
    write_files(path, **files)
    for name in models or ["model.onnx"]:
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).touch()
    return Folder(path)


@pytest.mark.parametrize(
    "models",
    [
        ["model.onnx", "model_q4.onnx"],
        ["onnx/model.onnx", "onnx/model_fp16.onnx"],
        ["decoder_model_merged.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"],
        ["phi.onnx"],
    ],
)
def test_the_usual_file_is_found(tmp_path, models):
    assert folder_with(tmp_path, *models).model == tmp_path / models[0]


def test_genai_names_its_file_and_sizes(tmp_path):
    decoder = {"filename": "b.onnx", "head_size": 96, "num_key_value_heads": 2, "num_attention_heads": 8}
    settings = {"genai_config_json": {"model": {"context_length": 99, "decoder": decoder}}}
    folder = folder_with(tmp_path, "model.onnx", "b.onnx", config_json={"max_position_embeddings": 7}, **settings)
    assert (folder.model.name, folder.context_length, folder.cache_heads, folder.head_width) == ("b.onnx", 99, 2, 96)


def test_a_file_in_the_subfolder_has_the_settings_above_it(tmp_path):
    folder_with(tmp_path, "onnx/a.onnx", config_json='\ufeff{"n_positions": 7, "n_embd": 24, "n_head": 3}')
    folder = Folder(tmp_path / "onnx" / "a.onnx")
    assert (folder.context_length, folder.cache_heads, folder.head_width) == (7, 3, 8)


def test_settings_may_be_saved_as_utf_16(tmp_path):
    (tmp_path / "config.json").write_text('{"n_positions": 7}', encoding="utf-16")
    assert folder_with(tmp_path, "a.onnx").context_length == 7


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("config.json", "cp1252"), ("chat_template.jinja", "cp1252"), ("chat_template.jinja", "utf-16")],
)
def test_a_file_in_another_encoding_is_named(tmp_path, name, encoding):
    (tmp_path / name).write_text('{"name": "café"}', encoding=encoding)
    with pytest.raises(ModelError, match=f"{name} is not UTF-8 text: .*can't decode"):
        Chat(folder_with(tmp_path))


@pytest.mark.parametrize(
    ("config", "switches"),
    [
        ({"original_max_position_embeddings": 9, "rope_scaling": {"type": "su", "long_factor": [2]}}, {9}),
        ({"rope_parameters": {"original_max_position_embeddings": 9, "long_factor": [2]}}, {9}),
        ({"original_max_position_embeddings": 9, "rope_scaling": None}, set()),
        ({"rope_scaling": {"original_max_position_embeddings": 9, "rope_type": "llama3"}}, set()),
    ],
)
def test_only_long_rope_switches_tables(tmp_path, config, switches):
    assert folder_with(tmp_path, config_json=config).table_switches == switches


def test_missing_and_ambiguous_files_are_named(tmp_path):
    with pytest.raises(ModelError, match="there is no .*absent"):
        Folder(tmp_path / "absent")
    with pytest.raises(ModelError, match="holds no ONNX file"):
        Folder(tmp_path)
    with pytest.raises(InputError, match="name one of a.onnx, onnx/b.onnx"):
        folder_with(tmp_path, "a.onnx", "onnx/b.onnx")
    with pytest.raises(ModelError, match="has no tokenizer.json"):
        Vocabulary(Folder(tmp_path / "a.onnx"))


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return Vocabulary(folder_with(tmp_path_factory.mktemp("words"), tokenizer_json=tokenizer()))


TEXT = st.text(st.sampled_from("ab c\né語🙂\ufffd"), min_size=1)


@given(TEXT, TEXT)
def test_pieces_add_up_to_the_text_and_split_no_character(vocabulary, prompt, answer):
    before, whole = (vocabulary.encode(text, None, add_special_tokens=True) for text in (prompt, f"{prompt} {answer}"))
    if whole[: len(before)] == before:
        pieces = list(vocabulary.stream(whole[len(before) :], before))
        assert "".join(pieces) == f" {answer}"
        assert len(pieces) >= len(answer.replace("\ufffd", "")) / 2


def test_an_unfinished_character_is_marked_and_unknown_tokens_are_left_out(vocabulary):
    tokens = [TOKENS.index("a"), 1, len(TOKENS) + 5, TOKENS.index("b"), TOKENS.index("<0xE8>")]
    assert list(vocabulary.stream(tokens)) == ["a", "b", "\ufffd"]


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template_jinja": "{{ messages[0].role }}", "tokenizer_config_json": {"chat_template": "older"}},
        {"chat_template_json": {"chat_template": "user"}},
        {"tokenizer_config_json": {"chat_template": "{{ eos_token }}", "eos_token": {"content": "user"}}},
        {"tokenizer_config_json": {"chat_template": [{"name": "tools"}, {"name": "default", "template": "user"}]}},
    ],
)
def test_a_template_is_found_wherever_transformers_saves_it(tmp_path, files):
    assert Chat(folder_with(tmp_path, **files)).write(MESSAGES) == "user"


def test_templates_have_what_transformers_gives_them(tmp_path):
    template = """{% for message in messages * 2 %}
        {% generation %}{{ message.content | tojson }}{% endgeneration %}
        {% break %}
    {% endfor %}{{ strftime_now('%Y') | length }}{{ tools is none }}"""
    assert Chat(folder_with(tmp_path, chat_template_jinja=template)).write(MESSAGES) == '"é < {{ 1 }}"4True'


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", InputError, "refuses these messages: roles must alternate"),
        ("{% if %}", ModelError, "TemplateSyntaxError"),
        ("{{ messages.__class__.__name__ }}", ModelError, "SecurityError"),
        ("{{ messages.clear() }}", ModelError, "SecurityError"),
    ],
)
def test_a_template_fails_by_name_and_stays_in_its_sandbox(tmp_path, template, error, message):
    with pytest.raises(error, match=message):
        Chat(folder_with(tmp_path, chat_template_jinja=template)).write(MESSAGES)
