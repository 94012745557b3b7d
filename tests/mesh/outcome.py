"""What the simulated job and the emulated one must have in common."""

from pathlib import Path

from tests.mesh.layout import EVALUATING, SMALLEST

EMULATED = Path(__file__).with_name("emulated.json")


def outcome(job):
    verdict, entries = job.diagnose(), job.collectives().df
    pending = entries[~entries["done"]].sort_values("created")
    stands = {
        str(rank): f"{len(own)} pending, from {own['op'].iloc[0]} #{own['seq'].iloc[0]} "
        f"in {own['desc'].iloc[0]} with {own['peer'].iloc[0]}"
        for rank, own in pending.groupby("rank")
        if SMALLEST.fate_of(SMALLEST.place_of(rank)[1]) != EVALUATING
    }
    findings = sorted([finding["cause"], finding["culprits"], finding["suspects"]] for finding in verdict.findings)
    return {"state": verdict.state, "findings": list(map(str, findings)), "stands": stands}
