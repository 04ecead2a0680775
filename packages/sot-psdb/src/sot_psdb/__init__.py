"""Shows what SOT did with a program, and helps to find out why: ``import sot_psdb as psdb``."""

from sot_psdb.bisection import bisect
from sot_psdb.checks import check_no_breakgraph, check_no_fallback
from sot_psdb.markers import assert_true, breakgraph, breakpoint, fallback, in_sot, print
from sot_psdb.recording import explain
from sot_psdb.report import REPORT_VERSION, Report, load_report

__all__ = [
    "REPORT_VERSION",
    "Report",
    "assert_true",
    "bisect",
    "breakgraph",
    "breakpoint",
    "check_no_breakgraph",
    "check_no_fallback",
    "explain",
    "fallback",
    "in_sot",
    "load_report",
    "print",
]
