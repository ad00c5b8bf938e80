import subprocess
import sys


def bench(*words):
    return subprocess.run([sys.executable, "-m", "llamasrv", "bench", *map(str, words)], capture_output=True, text=True)


def test_it_prints_a_rate_for_each_test(tiny_model_file):
    done = bench("-m", tiny_model_file, "-t", 1, "--prompt", 20, "--generate", 3, "--streams", 1, 2, "--depth", 40)
    title, _, *rows = done.stdout.splitlines()
    assert (done.returncode, title) == (0, "tiny.gguf, 1 threads, depth 40")
    names, medians, bests = zip(*(row.rsplit(maxsplit=2) for row in rows), strict=True)
    assert names == ("prefill, 20 tokens", "decode, 1 stream", "decode, 2 streams")
    assert all(0 < float(median) <= float(best) for median, best in zip(medians, bests, strict=True))


def test_a_missing_model_is_one_line(tmp_path):
    done = bench("-m", tmp_path / "missing.gguf")
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert "missing.gguf does not exist" in line
