"""Find what looks like a password or a token in a line of a log."""

import re

# As `env`, `set -x`, a command line, YAML or a printed dictionary shows a name and its value.
_IS = rb"""(?:=|\\?['"]?: +)"""
_QUOTE = rb"""(?:\\?['"])?"""
_WORD = rb"""[^\s'"\\]"""
_OF_A_TOKENIZER = b"".join(rb"(?<!%b_)" % name for name in b"PAD BOS EOS UNK SEP CLS MASK".split())
_BEFORE_AND_SECRET = (
    (rb"(?i:secret|passw(?:or)?d|_pass)" + _IS + rb"""\\?['"]""", rb"""[^'"\\\n]{1,500}"""),
    (rb"(?:(?i:secret|passw(?:or)?d)|_PASS)" + _IS + rb"|--password +", rb"(?!None|null)" + _WORD + rb"{4,}"),
    (rb"(?:%bTOKEN|_JWT|_KEY|APIKEY)" % _OF_A_TOKENIZER + _IS + _QUOTE, rb"(?!\d+\b)" + _WORD + rb"{6,}"),
    # In small letters these are also ordinary options, so the value must look random.
    (
        rb"(?:(?i:token|jwt|_key|apikey)" + _IS + rb"|-(?:token|key) +|Bearer +)" + _QUOTE,
        rb"(?=[\w-]*\d)[\w+/=.-]{16,}",
    ),
    (rb"://[^\s/:@]{1,200}:", rb"[^\s/@]{1,2000}(?=@)"),
    (rb"\b", rb"(?:hf_|gh[pousr]_)[A-Za-z0-9]{30,}|(?:github_pat_|glpat-|nvapi-)[\w-]{20,}|A[KS]IA[A-Z0-9]{16}\b"),
)
_SECRET = re.compile(b"|".join(b"(%b)(?:%b)" % pair for pair in _BEFORE_AND_SECRET))
# Every match holds one of these. Few lines do, and the others are spared the slow search.
_HINT = re.compile(rb"secret|pass|token|jwt|[_i-]key|bearer|://|hf_|gh._|github_|glpat|nvapi|a[ks]ia")


def redacted(line: bytes) -> tuple[bytes, int]:
    """With REMOVED in the place of each, and how many there were. A record stays valid JSON."""
    if not _HINT.search(line.lower()):
        return line, 0
    return _SECRET.subn(lambda match: match[match.lastindex or 0] + b"REMOVED", line)
