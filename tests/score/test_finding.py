"""Finding the files that are runs, and grouping them into sets."""

import gzip
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlperf_train.score.cli import main
from tests.support.made_logs import SCORE, TIMES, findings, lora_log, write_set, write_submission


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def add_other_files(folder):
    sample = lora_log(1, 30).text()
    for name in ("README.md", "run.sub", "compliance_checker.log", ".result_0.txt.swp"):
        (folder / name).write_text(sample)
    (folder / "weights.bin").write_bytes(b"\0" + sample.encode())
    (folder / "notes.txt").write_text("the marker is :::MLLOG and so on")
    (folder / "gone.log").symlink_to("nowhere")
    (folder / "loop").symlink_to(".")
    os.mkfifo(folder / "pipe.log")


@pytest.mark.parametrize("name", ["result_{}.txt", "RESULT_{}.TXT", "240517_{}.log", "slurm-8{}.out", "job.o{}", "{}"])
def test_logs_of_any_name_are_found_and_other_files_ignored(tmp_path, score, name):
    add_other_files(write_set(tmp_path, name=name))
    status, [result] = score("check", tmp_path)
    assert (status, result["minutes"], len(result["runs"]), result["findings"]) == (0, SCORE, 10, [])


def test_names_and_compression_may_be_mixed(tmp_path, score):
    write_set(tmp_path)
    (tmp_path / "result_1.txt").rename(tmp_path / "slurm-81.out")
    for old, new in (("result_2.txt", "240517_2.log.gz"), ("result_3.txt", "result_3.txt.gz")):
        (tmp_path / new).write_bytes(gzip.compress((tmp_path / old).read_bytes()))
        (tmp_path / old).unlink()
    assert score(tmp_path)[1][0]["minutes"] == SCORE


def test_a_jobs_whole_output_is_not_another_run(tmp_path, score):
    write_set(tmp_path, name="240517_{}.log")
    (tmp_path / "job.out").write_text("".join(path.read_text() for path in sorted(tmp_path.iterdir())))
    status, [result] = score("check", tmp_path)
    assert (status, result["minutes"], len(result["runs"])) == (0, SCORE, 10)
    assert findings(result, "skipped-file")[0]["file"] == str(tmp_path / "job.out")


def test_other_logs_beside_a_complete_set_are_skipped(tmp_path, score):
    (write_set(tmp_path) / "trial.log").write_text(lora_log(99, 40).text())
    _, [result] = score(tmp_path)
    assert (result["minutes"], len(findings(result, "skipped-file"))) == (SCORE, 1)


def test_files_are_grouped_by_folder_and_benchmark(tmp_path, score):
    write_set(tmp_path / "a", [1, 2], name="bert_{}.log", submission_benchmark="bert")
    write_set(tmp_path / "a", name="lora_{}.log")
    (tmp_path / "a/config.sh").write_text("export LR=1")
    write_set(tmp_path / "b", TIMES[:9])
    (tmp_path / "b/result_9.txt").touch()  # It died before its first record.
    for paths in ([tmp_path], [*(tmp_path / "a").iterdir(), tmp_path / "b", tmp_path / "a/../b/result_0.txt"]):
        found = [(result["benchmark"], len(result["runs"]), result["minutes"]) for result in score(*paths)[1]]
        assert found == [("bert", 2, None), ("llama2_70b_lora", 10, SCORE), ("llama2_70b_lora", 10, SCORE)]


@pytest.fixture
def repository(tmp_path):
    root = tmp_path / "training_results_v5.1"
    for name in ("one", "two"):
        write_set(write_submission(root / name) / "discarded", [1])
        write_set(root / name / "benchmarks/example", [1])
    (root / "two/results/box/llama2_70b_lora/scaling.json").write_text('{"scaling_factor": 2}')
    return root


@pytest.mark.parametrize("packed", [None, "zip", "tar", "gztar", "xztar"])
def test_a_repository_plain_or_packed(repository, score, packed):
    path = (
        shutil.make_archive(repository.parent / "all", packed, repository.parent, repository.name)
        if packed
        else repository
    )
    status, sets = score("check", path)
    assert (status, [(found["ruleset"], found["minutes"]) for found in sets]) == (0, [("5.1.0", SCORE), ("5.1.0", 29)])


@pytest.mark.parametrize(
    ("name", "given"), [("job[1]", "job[1]"), ("my runs", "my runs/"), ("here", "."), ("check", "./check")]
)
def test_odd_and_read_only_folders_and_nothing_is_written(tmp_path, name, given):
    folder = write_set(tmp_path / name, samples=3072)  # The official tools would write scaling.json.
    folder.chmod(0o555)
    before, homes = snapshot(tmp_path), dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(tmp_path))
    command = [sys.executable, "-m", "mlperf_train.score.cli", given]
    done = subprocess.run(
        command, cwd=folder if given == "." else tmp_path, env=os.environ | homes, capture_output=True
    )
    assert (done.returncode, done.stderr, snapshot(tmp_path)) == (0, b"", before)
    assert (
        b"raw score: 14.500 min\n  scaling factor: 1.0347 (convergence points)\n  time to train: 15.003" in done.stdout
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("nowhere", "does not exist"),
        ("empty", "no :::MLLOG"),
        ("notes.txt", "no :::MLLOG"),
        ("cut.tar.gz", "cannot read"),
    ],
)
def test_nothing_readable_gets_one_sentence(tmp_path, capsys, name, words):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "cut.tar.gz").write_bytes(b"\x1f\x8b\x08")
    assert main([str(tmp_path / name)]) == 2
    out, err = capsys.readouterr()
    assert out == "" and words in err and err.count("\n") == 1


def test_the_scorer_runs_without_the_heavy_libraries(tmp_path):
    blocked = "import sys; sys.modules.update(dict.fromkeys(['torch', 'pandas', 'scipy', 'numpy']))"
    code = f"{blocked}; from mlperf_train.score.cli import main; sys.exit(main())"
    assert subprocess.run([sys.executable, "-c", code, "check", "--strict", write_submission(tmp_path)]).returncode == 0


def test_a_set_whose_runs_all_died_before_a_record_is_reported(tmp_path, score):
    (write_submission(tmp_path).parent / "bert").mkdir()
    (tmp_path / "results/box/bert/result_0.txt").write_text("srun: error")
    status, sets = score(tmp_path)
    assert (status, [(found["benchmark"], found["valid"]) for found in sets]) == (
        1,
        [("bert", False), ("llama2_70b_lora", True)],
    )
    assert main([str(tmp_path / "results/box/bert")]) == 2


def test_a_short_set_names_the_skipped_logs(tmp_path, score):
    (write_set(tmp_path, TIMES[:9], name="lora_compliance_{}.log") / "slurm-83.out").write_text("srun: error")
    _, [result] = score(tmp_path)
    assert (len(result["runs"]), findings(result, "skipped-file")[0]["file"]) == (9, str(tmp_path / "slurm-83.out"))


def test_runs_that_start_together_are_not_duplicates(tmp_path, score):
    (write_set(tmp_path, TIMES[:9]) / "slurm-83.out").write_text(lora_log(30, seed=1).text())
    assert score(tmp_path)[1][0]["minutes"] == SCORE


@pytest.mark.parametrize(("closed", "status"), [("notes.txt", 0), ("more", 0), ("result_0.txt", 2)])
def test_what_cannot_be_read_is_named(tmp_path, capsys, monkeypatch, closed, status):
    (write_set(tmp_path) / "more").mkdir()
    (tmp_path / "notes.txt").touch()

    def refusing(call):  # File modes do not apply to root.
        def refuse(path, *arguments, **options):
            if path == tmp_path / closed:
                raise PermissionError(13, "Permission denied")
            return call(path, *arguments, **options)

        return refuse

    monkeypatch.setattr(os, "scandir", refusing(os.scandir))
    monkeypatch.setattr(Path, "open", refusing(Path.open))
    assert main([str(tmp_path)]) == status and f"{closed}: Permission denied" in capsys.readouterr().err
