import re
import shlex
from pathlib import Path

import pytest

from llamasrv.cli.arguments import parse_arguments
from llamasrv.cli.flags import FLAGS
from llamasrv.config import SystemPrompt


def parse(line, **environment):
    return parse_arguments(shlex.split(f"-m a.gguf {line}"), environment)


@pytest.fixture
def refusal(capsys):
    def message(line, **environment):
        with pytest.raises(SystemExit) as exit_:
            parse(line, **environment)
        [line] = capsys.readouterr().err.splitlines()
        assert exit_.value.code == 2
        return line

    return message


@pytest.mark.parametrize("line", ["-c 99", "--ctx-size 99", "--ctx_size 99", "--ctx-size=99", "-c 5 -c +99"])
def test_spellings_of_a_flag(line):
    assert parse(line).ctx_size == 99


def test_a_value_may_look_like_a_flag():
    config = parse("--api-key -Xk_1=,--b --presence-penalty -1e-3 -a my_model=2 -n -2")
    assert (config.api_keys, config.alias, config.n_predict) == (("-Xk_1=", "--b"), "my_model=2", -2)
    assert config.request_defaults == {"presence_penalty": -0.001}


def test_automatic_values_are_the_defaults():
    assert parse("-np -1 -t -1 -c 0 -ngl auto -cb -fa --jinja -fa on -ctk f16") == parse("")


def test_tuning_flags_are_noted_once_each():
    assert parse("--numa -tb 4 --numa distribute --no-warmup -tb 2").ignored_flags == ("--numa", "-tb", "--no-warmup")


def test_sampling_flags_become_request_defaults():
    line = (
        r"--temp 0.1 -s 7 -l 5+1.5 --logit-bias 6-inf --ignore-eos --dry-sequence-breaker '\n' --samplers 'top_k;temp'"
    )
    assert parse(line).request_defaults == {
        "temperature": 0.1,
        "seed": 7,
        "logit_bias": [(5, 1.5), (6, False)],
        "ignore_eos": True,
        "dry_sequence_breakers": ["\n"],
        "samplers": "top_k;temp",
    }


def test_a_flag_beats_a_variable():
    variables = {"LLAMA_ARG_PORT": "1", "LLAMA_ARG_N_PARALLEL": "2", "LLAMA_API_KEY": "old", "LLAMA_ARG_HOST": ""}
    config = parse("--port 3 --api-key new", **variables, LLAMA_ARG_HF_REPO="a/b", LLAMA_ARG_HF_FILE="c")
    assert (config.port, config.parallel, config.api_keys, config.host) == (3, 2, ("new",), "127.0.0.1")
    assert (config.model, config.hf_repo) == (Path("a.gguf"), None)


@pytest.mark.parametrize(("text", "value"), [("1", True), ("True", True), ("on\r", True), ("0", False), ("off", False)])
def test_variables_for_switches(text, value):
    config = parse("", LLAMA_ARG_EMBEDDINGS=text, LLAMA_ARG_NO_CONTEXT_SHIFT=text)
    assert (config.embedding, config.context_shift) == (value, not value)


def test_spellings_of_adapters():
    config = parse("--lora a,b --lora-scaled c:0.5,d:e:-1 --lora-scaled f -.25 -c 9")
    scales = [(str(file), scale) for file, scale in config.loras]
    assert scales == [("a", 1), ("b", 1), ("c", 0.5), ("d:e", -1), ("f", -0.25)]


def test_spellings_of_placement():
    assert [parse(f"-ngl {text}").gpu_layers for text in ("0", "99", "ALL", "-1")] == [0, 99, "all", "auto"]
    assert parse("-ts 3,1").tensor_split == parse("-ts 3/1").tensor_split == (3, 1)


def test_chats_slide_only_if_that_is_asked_for():
    lines = ("", "--context-shift", "--no-context-shift")
    assert [parse(line).chat_context_shift for line in lines] == [False, True, False]


def test_a_preset_yields_to_flags():
    config = parse_arguments(["-b", "64", "--fim-qwen-1.5b-default"], {})
    assert (config.hf_repo, config.port, config.batch_size) == ("ggml-org/Qwen2.5-Coder-1.5B-Q8_0-GGUF", 8012, 64)
    assert config.request_defaults == {"n_cache_reuse": 256}


@pytest.mark.parametrize(
    "line",
    [
        *("--mmproj a", "-hfd a/b", "--draft-max -1", "--slot-save-path missing", "--reranking", "-sm none"),
        *("--lora-scaled a", "--lora-scaled a:b", "--chat-template-kwargs []", "-j {", "--grammar-file missing"),
        *("-ngl some", "-mg -1", "-ts 0,0", "-ctk q4_0", "--pooling rank", "--ctx 5", "-hf a/b", "--hf-file a"),
        *("-c many", "-c -5", "-c", "-c 2 -np 3", "--port 70000", "--top-p -1", "--mirostat 3", "--top-k 1.5", "-l 5"),
        *("--rope-freq-base nan", "--api-key ,", "--api-key-file missing", "--path missing", "--ssl-key-file a"),
        *("--log-file missing/log", "--log-file ~no-such-user/log", "--api-prefix /{a}", "stray"),
    ],
)
def test_a_bad_or_absent_flag_is_refused_by_name(refusal, line):
    assert line.split()[0] in refusal(line)


@pytest.mark.parametrize("name", ["LLAMA_ARG_CTX_SIZE", "LLAMA_ARG_MLOCK", "LLAMA_ARG_MMPROJ"])
def test_so_is_a_variable(refusal, name):
    assert name in refusal("", **{name: "maybe"})


def test_a_key_file_as_people_save_it(tmp_path, refusal):
    file = tmp_path / "keys"
    file.write_bytes(b"\xef\xbb\xbffirst \r\n\r\n  # retired\r\n\tsecond")
    assert parse(f"--api-key-file {file} --api-key third").api_keys == ("first", "second", "third")
    file.write_text("# nothing yet\n")
    assert "open" in refusal(f"--api-key-file {file}")


def test_a_system_prompt_file_as_people_save_it(tmp_path, refusal):
    file = tmp_path / "system.json"
    file.write_bytes('\ufeff{\r\n"prompt": "Café", "anti_prompt": null}\r\n'.encode())
    assert parse(f"-spf {file}").system_prompt == SystemPrompt(prompt="Café")
    for text in ("You are helpful.", '{"system": "You are helpful."}'):
        file.write_text(text)
        assert '{"prompt": ' in refusal(f"-spf {file}")


def test_help_and_the_manual_name_every_flag(capsys):
    with pytest.raises(SystemExit) as exit_:
        parse("--help")
    assert exit_.value.code == 0
    names = {name for flag in FLAGS for name in flag.names.split()}
    for text in (capsys.readouterr().out, (Path(__file__).parents[2] / "docs/flags.md").read_text()):
        assert names - set(re.findall(r"-[\w.-]*\w", text)) == set()
