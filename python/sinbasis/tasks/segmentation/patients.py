"""Identifies the cases of one patient, which must stay in one split."""

import re
from collections.abc import Sequence

PATIENT_KEYS = ("patient", "patient_id", "subject", "subject_id", "group")  # of a case in dataset.json

_PATIENT_PATTERNS = (
    # patient012_frame01, sub-07_ses-2
    r"(.*?(?<![a-z])(?:patient|subject|participant|subj|sub|pat)[-_ ]?[a-z]*\d[a-z\d]*?)[-_. ].+",
    # case12_visit2, 0041_ED
    r"(.*?\d)[-_. ](?:(?:ses|session|visit|timepoint|tp|frame)[-_]?\d+|e[ds]|baseline|follow-?up\d*)"
    r"(?:[-_. ].*)?",
    # BraTS-GLI-00012-001, whose last number is the time point
    r"(brats-[a-z]+-\d{5})-\d{3}",
)


def parse_patient_id(case_name: str) -> str:
    """Return the lowercase part of `case_name` that identifies the patient. By default it is all of it."""
    matches = (re.fullmatch(pattern, case_name.lower()) for pattern in _PATIENT_PATTERNS)
    return next((match[1] for match in matches if match), case_name.lower())


def assign_groups(case_names: Sequence[str], recorded_ids: Sequence[str | None]) -> list[str]:
    """Return each case's group: the patient id that dataset.json or its header records, or that in its name.

    An id that every case shares is an anonymizer's placeholder.
    """
    is_placeholder = len(set(recorded_ids)) == 1
    return [
        recorded_id if recorded_id and not is_placeholder else parse_patient_id(name)
        for name, recorded_id in zip(case_names, recorded_ids, strict=True)
    ]
