"""Format a qualification as JUnit XML, with a case for the verdict, each stage and each node."""

from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement

from mlperf_train.score.formats import junit_text
from mlperf_train.score.qualification import text
from mlperf_train.score.qualification.result import Finding, Qualification
from mlperf_train.score.text import one_line


def as_junit(result: Qualification) -> str:
    root = Element("testsuites", name="mlperf-train qualify", time=f"{result.seconds:.3f}")
    stages, nodes = (SubElement(root, "testsuite", name=name) for name in ("stages", "nodes"))
    outcome = text.outcome(result)
    for stage in result.stages:
        findings = [finding for finding in result.findings if finding.stage == stage.name]
        tag = {"passed": None, "failed": "failure"}.get(stage.status, "skipped")
        message = ": ".join(filter(None, (text.STATUS_WORDS[stage.status], stage.note)))
        _case(stages, stage.name, tag, message, findings).set("time", f"{stage.seconds:.3f}")
    verdict = [outcome, *text.reasons(result), *[text.exclude_option(result)] * bool(result.exclude)]
    _case(stages, "verdict", None if outcome == "passed" else "failure", " ".join(verdict), [])
    by_node = defaultdict(list)
    for finding in result.findings:
        by_node[finding.node].append(finding)
    for node in result.nodes:
        tag = "failure" if node.status != "passed" else "skipped" if outcome == "incomplete" else None
        _case(nodes, node.name, tag, "incomplete" if tag == "skipped" else node.status, by_node[node.name])
    for element in (root, *root):
        element.set("skipped", str(len(element.findall(".//skipped"))))
    return junit_text(root)


def _case(suite: Element, name: str, tag: str | None, message: str, findings: list[Finding]) -> Element:
    case = SubElement(suite, "testcase", classname=suite.attrib["name"], name=one_line(name))
    lines = [one_line(f"{each.severity}: {each.stage}: {text.described(each)}") for each in findings]
    errors = [text.described(each) for each in findings if each.severity == "error" and tag == "failure"]
    if tag:
        SubElement(case, tag, message=one_line(errors[0] if errors else message)).text = "\n".join(lines)
    else:
        SubElement(case, "system-out").text = "\n".join([one_line(message), *lines])
    return case
