"""Every log is scored or reported with a reason, and every format says which runs counted."""

import gzip
import io
import json
import os
import re
import shutil
import tarfile
import zipfile

import pytest

from mlperf_train import score as api
from mlperf_train.score.formats import FORMATS
from tests.support.made_logs import SCORE, TIMES, findings, lora_log, write_set, write_submission

RUN = lora_log(99, 40).text()
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 12345\n"


def tar_of(name, content):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        (member := tarfile.TarInfo(name)).size = len(content)
        tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


UNSCORED = {
    "seed_1.out": (re.sub(r'"time_ms": \d+, ', "", RUN).encode(), "no number for time_ms"),
    "docker.json": (json.dumps({"log": RUN}).encode(), "not JSON"),
    "tail.txt": (RUN.splitlines()[-1].encode(), "only part of a run"),
    "cut.log.gz": (gzip.compress(RUN.encode())[:20], "cut off"),
    "empty.log": (b"", "no :::MLLOG record"),
    "died/result_0.txt": (b"srun: error", "no :::MLLOG record"),
    "result_10.txt": (POINTER.encode(), "Git LFS pointer"),
    "result_11.txt.zst": (b"\x28\xb5\x2f\xfd\0", "unpack it"),
    "more.tar": (tar_of("result_0.txt", RUN.encode()), "not opened"),
    "backup": (tar_of("result_0.txt", RUN.encode()), "tar archive"),
    "compliance_run.log": (RUN.encode(), "checker's report"),
    ".run.log": (RUN.encode(), "hidden file"),
    ".cut/trial/result_0.txt": (RUN.encode(), "hidden folder"),
    "pruned_results/result_12.txt": (RUN.encode(), "discarded"),
    "power/result_0.txt": (RUN.encode(), "power logs"),
    "pruned_results/node_1.log": (RUN.encode(), "discarded"),
    "pruned_results/run.jsonl": (RUN.encode(), "discarded"),
    "pruned_results/result_13.txt.bak": (RUN.encode(), "discarded"),
    "pruned_results/result_14.txt": (POINTER.encode(), "Git LFS pointer"),
    ".cut/seed_2.out": (re.sub(r'"time_ms": \d+, ', "", RUN).encode(), "no number for time_ms"),
}


@pytest.mark.parametrize("packing", [None, "gztar", "zip"])
def test_each_log_that_is_not_scored_is_named_with_the_reason(ask, tmp_path, packing):
    folder = write_set(tmp_path / "runs")
    for name, (content, _) in UNSCORED.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "compliance_checker.log").write_text((folder / "result_0.txt").read_text())
    (folder / "notes.txt").write_text("no log")
    (folder / "photo.jpg").write_bytes(bytes(range(256)))
    path = shutil.make_archive(tmp_path / "all", packing, folder) if packing else folder
    answer = ask(path, "--json")
    reasons = {os.path.relpath(each["file"], path): each["reason"] for each in answer.json["skipped"]}
    assert (answer.status, [each["minutes"] for each in answer.json["sets"]]) == (0, [SCORE])
    assert reasons.keys() == UNSCORED.keys() and all(words in reasons[name] for name, (_, words) in UNSCORED.items())
    assert all(os.path.basename(name) in ask(path).err for name in ("seed_1.out", "more.tar"))  # noqa: PTH119
    for form in ("markdown", "junit", "github"):
        assert "Git LFS pointer" in ask(path, "--format", form).out


@pytest.mark.parametrize(("content", "words"), [(UNSCORED["seed_1.out"][0], "time_ms"), (POINTER.encode(), "Git LFS")])
@pytest.mark.parametrize("folder", ["runs", "bert"])
def test_unreadable_logs_are_not_reported_as_missing(ask, tmp_path, content, words, folder):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "seed_1.out").write_bytes(content)
    (tmp_path / folder / "result_0.txt").touch()
    answer = ask(tmp_path)
    assert answer.status == 2 and "seed_1.out" in answer.err and words in answer.err


def test_a_git_lfs_pointer_is_not_taken_for_a_failed_run(score, tmp_path):
    (write_set(tmp_path) / "result_0.txt").write_text(POINTER)
    status, [result] = score(tmp_path)
    assert status == 1 and "Git LFS pointer" in findings(result, "skipped-file")[0]["message"]
    with pytest.raises(api.InputError, match="Git LFS pointer"):
        api.read_log(tmp_path / "result_0.txt")


@pytest.mark.parametrize("form", [lambda text: b"\0" * 600_000 + text.encode(), lambda text: text.encode("utf-16-le")])
def test_a_log_of_any_name_may_have_nuls_and_late_markers(score, tmp_path, form):
    log = write_set(tmp_path, name="job.o{}") / "job.o3"
    log.write_bytes(form(log.read_text()))
    assert score(tmp_path)[1][0]["minutes"] == SCORE


def test_links_to_files_are_followed_and_others_are_reported(ask, tmp_path):
    folder = write_set(tmp_path / "all/runs")
    (folder / "result_3.txt").rename(tmp_path / "all/third.bin")
    (folder / "result_3.txt").symlink_to("../third.bin")
    (folder / "gone.log").symlink_to("nowhere")
    (tmp_path / "all/latest").symlink_to("runs")
    (tmp_path / "all/other").symlink_to(write_set(tmp_path / "outside", [1]))
    for path in (tmp_path / "all", shutil.make_archive(tmp_path / "all", "tar", tmp_path / "all")):
        found = ask(path, "--json").json
        named = {os.path.relpath(each["file"], path) for each in found["skipped"]} - {"third.bin"}
        assert ([each["minutes"] for each in found["sets"]], named) == ([SCORE], {"other", "runs/gone.log"})


def test_a_zip_with_backslashes_and_a_name_twice(ask, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr("runs/result_0.txt", RUN)
        for log in write_set(tmp_path / "runs").iterdir():
            zipped.writestr(f"runs\\{log.name}", log.read_text())
    found = ask(tmp_path / "a.zip", "--json").json
    assert found["sets"][0]["minutes"] == SCORE and "same name" in found["skipped"][0]["reason"]


def test_logs_outside_a_submissions_results_are_named_in_python_too(tmp_path):
    write_submission(tmp_path)
    example = write_set(tmp_path / "benchmarks", [1]) / "result_0.txt"
    with pytest.warns(UserWarning, match="outside the submission's results/"):
        assert len(api.score(tmp_path)) == 1
    assert len(api.score(tmp_path, example)) == 2


def test_runs_found_only_in_a_jobs_output_are_reported(score, tmp_path):
    first = (write_set(tmp_path, TIMES[:3]) / "result_0.txt").read_text()
    (tmp_path / "slurm-1.out").write_text(first + RUN)
    line = first.count("\n") + lora_log(99, 40).line("run_start")
    assert findings(score(tmp_path)[1][0], "skipped-file")[0]["message"].endswith(f"line(s) {line}")


def test_every_format_says_which_runs_counted(ask, tmp_path):
    folder = write_set(tmp_path / "runs", [5, *TIMES, 40])
    [result] = ask(folder, "--json").json["sets"]
    outside, dropped = "outside the median window", "dropped as the {}est".format
    assert [run["standing"] for run in result["runs"]] == [
        *(outside, dropped("fast"), *["counted"] * 8, dropped("slow"), outside)
    ]
    assert [(each["minutes"], each["taken"]) for each in result["windows"]] == [
        *((13.5, False), (SCORE, True), (16.875, False))
    ]
    ask("report", folder, "-o", tmp_path / "page.html")
    outputs = [ask(folder, "--format", form).out for form in FORMATS] + [(tmp_path / "page.html").read_text()]
    for text in [*outputs, ask("pack", folder, "-o", tmp_path / "acme").out]:
        assert "3 windows of 10, and the rules take the median one, from result_1.txt to result_10.txt" in text
        assert "dropped as the fastest" in text and outside in text


def test_a_report_names_no_folder_above_its_logs_and_no_exception(ask, tmp_path):
    def crash(log):
        log.abort()
        log.find("run_stop")["metadata"]["reason"] = "401 for https://example.invalid/?sig=quiet_owl"

    folder = write_submission(tmp_path / "quiet_owl/acme", change=crash)
    (tmp_path / "quiet_owl/acme/systems/box.json").write_text("[")
    assert ask("report", folder, "-o", tmp_path / "page.html").status == 0
    page = (tmp_path / "page.html").read_text()
    assert "quiet_owl" not in page and "acme/systems/box.json" in page and "did not converge" in page
