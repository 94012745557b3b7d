"""Words for what `--numerics` finds."""

from dbgext.analysis.explain.findings import MOST_EXAMPLES, MOST_PLACES, Finding, pdb_step, place, verb
from dbgext.analysis.numerics.batches import Twins, find_twins
from dbgext.analysis.numerics.drift import Parting, find_partings
from dbgext.analysis.numerics.nonfinite import Nonfinite, Spoiled, find_nonfinite
from dbgext.analysis.phases import locate, quote
from dbgext.protocol.messages.history import Flaw
from dbgext.protocol.numerics import describe_flaw
from dbgext.protocol.places import Frame
from dbgext.protocol.ranksets import name_ranks, unpack_members
from dbgext.protocol.text import one_line
from dbgext.tables.history import Histories

_HOLD = "`dbgext run --numerics --post-mortem` holds the rank there, with its batch."
_REMEDIES = {
    "input": "Check the data of that step, and how it is prepared.",
    "loss": "Check the targets of that step, and any log, root or division in the model and the loss.",
    "output": "Check any log, root or division in that stage.",
    "gradient": "The loss was finite, so look for a root or power of 0. `torch.autograd.detect_anomaly` names it.",
    "received": "It came from a later stage, or from the loss.",
}


def numerics_findings(histories: Histories, has_raised: bool) -> list[Finding]:
    """The earliest fault first."""
    faults = []
    if nonfinite := find_nonfinite(histories, has_raised):
        faults.append(_explain_nonfinite(nonfinite))
    partings = find_partings(histories)
    if strict := [parting for parting in partings if not parting.is_loose]:
        faults.append(_explain_drift(strict, histories))
    notes = [_explain_loose(partings[0])] if partings and not strict else []
    if twins := find_twins(histories):
        notes.append(_explain_twins(twins))
    return sorted(faults, key=lambda finding: finding.step or 0) + notes


def _site(what: Flaw | Spoiled) -> Frame | None:
    site = None if isinstance(what, Spoiled) else what["site"]
    return site and Frame(site["function"], site["file"], site["line"], site.get("code", ""))


def _describe(what: Flaw | Spoiled) -> str:
    if not isinstance(what, Spoiled):
        return describe_flaw(what)
    how = "was changed outside the optimizer, and" if what.was_changed_outside else "was updated, and"
    return f"the weight {one_line(what.name, 120)} {how} was no longer finite"


def _when(found: Nonfinite) -> str:
    return f"{'backward pass' if found.is_step_a_pass else 'step'} {found.step:,}"


def _explain_nonfinite(found: Nonfinite) -> Finding:
    ranks = sorted(found.first)
    what, site = found.first[ranks[0]], _site(found.first[ranks[0]])
    who = "on all ranks at once" if found.is_everywhere else f"on {name_ranks(ranks)}"
    summary = f"in {_when(found)}, {_describe(what)} {who}{f' ({locate(site)})' if site else ''}"
    finding = Finding(
        summary, "nonfinite", step=None if found.is_step_a_pass else found.step, next_step="%dist_history"
    )
    finding.where = [place(rank, at) for rank in ranks[:MOST_PLACES] if (at := _site(found.first[rank]))]
    finding.evidence = [quote(site)] if site and site.code else []
    if found.is_proven:
        finding.culprits = ranks
    elif not found.is_everywhere:
        finding.suspects = ranks
        passed_on = f"{verb(ranks, 'it', 'some of them')} may have had it from another rank"
        finding.evidence.append(
            "the loss had already blown up, so it may be first by chance" if found.had_blown_up else passed_on
        )
    finding.evidence += _how_it_spread(found)
    if found.held:
        finding.next_step = pdb_step(found.held[:1])
    finding.remedy = _remedy(found, what)
    return finding


def _how_it_spread(found: Nonfinite) -> list[str]:
    lines = []
    if found.clean:
        lines.append(f"{name_ranks(found.clean)} had finite values in that step, before the gradients were reduced")
    if later := sorted(set(found.affected) - found.first.keys()):
        lines.append(f"it has since spread to {name_ranks(later)}")
    if found.spoiled:
        lines.append(f"the weight {one_line(found.spoiled.name, 120)} is not finite after step {found.spoiled.step:,}")
    if found.held:
        lines.append(f"--post-mortem has held {name_ranks(found.held)} there")
    return lines


def _remedy(found: Nonfinite, what: Flaw | Spoiled) -> str:
    restart = f"Restart from a checkpoint before {_when(found)}."
    if found.held:
        return _REMEDIES["loss" if isinstance(what, Spoiled) else what["phase"]]
    if isinstance(what, Spoiled):
        cause = "Find the code that writes to it." if what.was_changed_outside else "Check the learning rate and eps."
        return f"{cause} {restart}"
    if found.had_blown_up or (found.is_everywhere and what["phase"] != "input"):
        return f"Check what all ranks share: the learning rate, clipping and the precision. {restart}"
    return f"{_REMEDIES[what['phase']]} {restart} {_HOLD}"


def _explain_drift(partings: list[Parting], histories: Histories) -> Finding:
    first = partings[0]
    culprits = sorted({rank for parting in partings for rank in parting.culprits})
    unclear = [parting for parting in partings if not set(parting.ranks) & set(culprits)]
    suspects = sorted({rank for parting in unclear for rank in parting.ranks})
    names = list(dict.fromkeys(one_line(parting.name, 120) for parting in partings))
    weights = names[0] + {1: "", 2: f" and {names[-1]}"}.get(len(names), f" and {len(names) - 1:,} more weights")
    if culprits:
        clause = f"{name_ranks(culprits)} {verb(culprits, 'has', 'have')} drifted from the other replicas in {weights}"
    else:
        clause = f"the replicas on {name_ranks(suspects)} differ in {weights}"
    finding = Finding(f"{clause}, first seen after step {first.step:,}", "drift", culprits, step=first.step)
    finding.suspects = suspects
    finding.evidence = [_describe_parting(parting) for parting in partings[:MOST_EXAMPLES]]
    if len(names) > MOST_EXAMPLES:
        finding.evidence.append(f"also {', '.join(names[MOST_EXAMPLES:16])}{', …' * (len(names) > 16)}")
    rates = _learning_rates(first, histories)
    finding.evidence += rates
    if first.changers:
        finding.evidence.append(f"only on {name_ranks(first.changers)} does it change between two steps")
        finding.remedy = "Code outside the optimizer writes to it there. Run that on all ranks, or on none."
    elif rates:
        finding.remedy = "Step the scheduler on all ranks, and with the same values."
    elif first.last_equal_step is None:
        finding.remedy = "Check that the gradients are reduced: call the wrapper, and not its `.module`."
    else:
        finding.remedy = "Check that all ranks clip, scale and step alike after the gradients are reduced."
    finding.next_step = "%dist_compare model"
    return finding


def _describe_parting(parting: Parting) -> str:
    sides = " against ".join(name_ranks(side) for side in parting.sides[:MOST_EXAMPLES])
    more = " and more" * (len(parting.sides) > MOST_EXAMPLES)
    equal = "never seen equal" if parting.last_equal_step is None else f"equal after step {parting.last_equal_step:,}"
    return f"{one_line(parting.name, 120)}: {sides}{more}, now about {parting.distance:.2g} of its norm apart; {equal}"


def _learning_rates(parting: Parting, histories: Histories) -> list[str]:
    """A schedule moves on between the answers of two ranks, so only a wide gap counts."""
    rates = [(side, histories.numerics[side[0]]["learning_rates"][:1]) for side in parting.sides[:MOST_EXAMPLES]]
    known = [rate[0] for _, rate in rates if rate]
    steps = {histories.numerics[side[0]]["checked_step"] for side, _ in rates}
    if len(known) < len(rates) or max(known) <= min(known) * (1 if len(steps) == 1 else 1.2):
        return []
    return ["the learning rate is " + ", ".join(f"{rate[0]:.4g} on {name_ranks(side)}" for side, rate in rates)]


def _explain_loose(parting: Parting) -> Finding:
    return Finding(
        f"the replicas on {name_ranks(parting.ranks)} have differed since step {parting.step:,}, "
        "which is right only if the job averages them now and then, as local SGD does",
        evidence=[_describe_parting(parting), "they step under `no_sync`, or with a communication hook of their own"],
        remedy="With gradient accumulation, the last pass of each step must be outside `no_sync`.",
        next_step="%dist_compare model",
        step=parting.step,
    )


def _explain_twins(twins: list[Twins]) -> Finding:
    ranks = sorted({rank for each in twins for rank in each.ranks})
    evidence = [
        f"{name_ranks(each.ranks)} had equal inputs in each of the last {each.steps} steps, "
        f"and average their gradients over {name_ranks(unpack_members(each.group))}"
        for each in twins[:MOST_EXAMPLES]
    ]
    clause = "train on the same batches" if len(twins) == 1 else "repeat the batches of other data-parallel ranks"
    remedy = "Give each data-parallel rank its own data: a `DistributedSampler`, or a seed that depends on the rank."
    return Finding(f"{name_ranks(ranks)} {clause}", "same_data", ranks, evidence, remedy)
