# %% [markdown]
# # Which write mode gives the agent a working memory?
#
# An agent can write to its slot memory when it trains, when it senses, at both times, or never. A0–A3 try those four
# modes on the memory as its specification drafted it, and R0–R3 on the repaired one. A run's report, under Runs below,
# explains the experiment.

# %% tags=["parameters"]
folder = "../../reports/reference/418d"

# %%
import math

import pandas as pd

import kvmem
from kvmem import plots
from kvmem.agent.agent import WRITE_MODES
from kvmem.files import read_json
from kvmem.studies.run import say, show
from kvmem.studies.statistics import MIN_SEEDS, NOT_RUN, Difference, paired
from kvmem.studies.study import NOTEBOOKS, built_in
from kvmem.studies.summary import Summary, in_words, outcome, targets

summary = Summary(folder)
runs = summary.runs
ARMS = built_in("418d").declared["ARMS"]
DRAFTED = {f"A{index}": mode for index, mode in enumerate(WRITE_MODES)}
REPAIRED = {f"R{index}": mode for index, mode in enumerate(WRITE_MODES)}
LABELS = {arm: f"{arm} {mode}" for arm, mode in (DRAFTED | REPAIRED).items()}

# %% [markdown]
# ## Every seed
#
# A dot is a seed. Read-back error says how much of a state the memory gives back: 0 is all of it, and 1 is no better
# than guessing. The other three say only whether reads select among distinct slots.

# %%
panels = {
    "readback_error": "read-back error",
    "attn_entropy_mean": "attention entropy (nats)",
    "slot_diversity": "slot diversity",
    "slots_used": "slots read",
}
lines = {
    "readback_error": ("guessing", 1),
    "attn_entropy_mean": ("uniform", math.log(runs.num_slots.iloc[0])),
    "slot_diversity": ("criterion", 0.5),
    "slots_used": ("all", runs.num_slots.iloc[0]),
}
colours = {LABELS.get(arm, arm): colour for arm, colour in summary.colours.items()}
plots.dots(runs.replace({"arm": LABELS}), panels, colours, lines)


def described(arm):
    settings = ARMS.get(arm, {"mode": "unknown"})
    parts = ["drafted" if settings.get("drafted") else "repaired", settings["mode"]]
    parts += [f"{name} = {value}" for name, value in settings.get("change", {}).items()]
    parts += ["orthogonality loss"] if settings.get("orthogonality") else []
    return ", ".join(parts)


findings = summary.findings()
show(pd.DataFrame({"what it is": map(described, findings.index), "diagnosis (runs)": findings}))

# %% [markdown]
# ## The recommendation
#
# It rests on two pieces of evidence.
#
# 1. **This study's read-back.** A mode has a working memory if it reads a state back better than when scrambled, and
#    better than R0, which is never written. Each must hold by a 95% interval over seeds.
# 2. **Another study's behaviour.** Actions are random here, so this study cannot tell what a memory is worth. Study
#    `cued-world` measures the harm that an agent takes under each mode. We use its runs beside this folder if they
#    have every mode at the default settings, and otherwise the reference runs that ship with kvmem.
#
# Of the modes with a working memory, we recommend the first that no other beats on harm, in the order `train_only`,
# `sense_only`, `both`: the specification's preference, and then the fewest writes. To beat a mode, another must lower
# harm clearly, and by more than 5% of the harm without writes.


# %%
def read_back(runs, arm):
    """The error minus each control's."""
    own = runs[runs.arm == arm]
    return {
        "scrambled": Difference.of(own.readback_error - own.readback_error_scrambled),
        "R0": paired(runs, "readback_error", arm, "R0"),
    }


def working_modes(runs):
    return [
        mode
        for arm, mode in REPAIRED.items()
        if all(difference.shows("lower") for difference in read_back(runs, arm).values())
    ]


def recommend(working, behaviour):
    worthwhile = 0.05 * behaviour[behaviour.arm == "off"].harm_per_tick.mean()

    def is_beaten(mode):
        excesses = [paired(behaviour, "harm_per_tick", mode, other) for other in working]
        return any(excess.shows("higher") and excess.mean > worthwhile for excess in excesses)

    return next((mode for mode in working if not is_beaten(mode)), None)


def behaviour_beside(folder):
    """cued-world's runs, and whose they are."""
    if (folder / "study.json").exists():
        about, own = read_json(folder / "study.json"), kvmem.load_results(folder).query("status == 'finished'")
        is_default = not (about["settings"] or about["swept"] or about["quick"])
        if is_default and own.arm.value_counts().reindex(WRITE_MODES, fill_value=0).min() >= MIN_SEEDS:
            return own, "its runs beside these"
    return pd.read_csv(NOTEBOOKS / "summaries" / "cued_world.csv"), "its reference runs"


working = working_modes(runs)
behaviour, whose = behaviour_beside(summary.folder.resolve().parent / "cued-world")
recommended = recommend(working, behaviour)

harm = behaviour.groupby("arm").harm_per_tick.mean()
error = summary.means(["readback_error"]).readback_error
evidence = {
    mode: {
        "read-back error (this study)": f"{error[arm]:.2f}" if summary.has(arm) else NOT_RUN,
        "harm a tick (cued-world)": f"{harm[mode]:.3f}",
        "recommended": "yes" if mode == recommended else "",
    }
    for arm, mode in REPAIRED.items()
}
show(pd.DataFrame(evidence).T)
say(f"The harm is from study cued-world: {whose}, on {behaviour.seed.nunique()} seeds.")

# %% [markdown]
# ## The specification's own rule
#
# Every arm must have entropy under 2.5 in two seeds of three, diversity over 0.5, and writes exactly when its mode has
# them. Sleep must also change the action head's choices in at least one writing arm. We count that only if the
# interval excludes zero, since any two noisy numbers differ.
#
# If the arm that never writes meets its criteria, the rule says `off`. Otherwise it takes the passing mode that leads
# on diversity and on the effect of sleep, and `train_only` in a tie.


# %%
def criteria(runs, modes):
    """For each arm that was run, whether it meets each criterion; None if there are too few seeds to tell."""
    by_arm = {arm: runs[runs.arm == arm] for arm in modes if (runs.arm == arm).any()}
    sleep_effects = [
        Difference.of(own.action_class_entropy_delta).shows("higher", "lower")
        for arm, own in by_arm.items()
        if modes[arm] != "off"
    ]
    table = {}
    for arm, own in by_arm.items():
        table[arm] = {
            "entropy": bool((own.attn_entropy_mean < 2.5).mean() >= 2 / 3),
            "diversity": bool(own.slot_diversity.mean() > 0.5),
            "writes": bool(((own.n_writes > 0) == (modes[arm] != "off")).all()),
        }
        if modes[arm] != "off":
            table[arm]["sleep"] = any(sleep_effects) or (None if None in sleep_effects else False)
    return table


def specified_rule(runs, modes):
    """The write mode that the rule picks, or None."""
    passing = {modes[arm]: arm for arm, met in criteria(runs, modes).items() if all(met.values())}
    if "off" in passing:
        return "off"
    runs = runs.assign(sleep_effect=runs.action_class_entropy_delta.abs())

    def beats(arm, other):
        readings = {paired(runs, metric, arm, other).reading for metric in ("slot_diversity", "sleep_effect")}
        return "higher" in readings and "lower" not in readings

    unbeaten = [mode for mode, arm in passing.items() if not any(beats(other, arm) for other in passing.values())]
    return next(iter(unbeaten or passing), None)


judged = criteria(runs, DRAFTED) | criteria(runs, REPAIRED)
table = {
    label: {name: outcome(met) for name, met in judged[arm].items()} if arm in judged else {"entropy": NOT_RUN}
    for arm, label in LABELS.items()
}
if judged:
    show(pd.DataFrame(table).T)
else:
    say("Not run: none of A0–A3 and R0–R3.")
by_rule = {}
for name, modes in [("drafted", DRAFTED), ("repaired", REPAIRED)]:
    if summary.has(*modes):
        by_rule[name] = specified_rule(runs, modes)
        say(f"On the {name} memory the rule gives {by_rule[name] or 'no mode'}.")
    else:
        say(f"On the {name} memory the rule needs all four arms, and some were not run.")
if by_rule.get("repaired") == "off":
    blank = summary.means(panels).loc["R0"]
    say(
        f"R0 was never written, so its slots are random. Random vectors are nearly orthogonal, which gives diversity "
        f"{blank.slot_diversity:.2f}, and sharp scores pick one of them for any cue, which gives entropy "
        f"{blank.attn_entropy_mean:.2f}. No criterion asks what a slot holds, so we do not follow this rule."
    )

# %% [markdown]
# ## Stricter targets for the repaired writing arms
#
# Entropy, diversity and slots read are those of the worst seed.

# %%
rows = []
for condition, suffix in [("", ""), (" with sleep", "_with_sleep")]:
    for arm in filter(summary.has, ["R1", "R2", "R3"]):
        own, name = summary.of(arm), f"{arm}{condition}"
        entropy = own[f"attn_entropy_mean{suffix}"].max()
        diversity, slots = own[f"slot_diversity{suffix}"].min(), own[f"slots_used{suffix}"].min()
        rows.append((f"{name}: entropy under 1.5", f"{entropy:.2f}", entropy < 1.5))
        rows.append((f"{name}: diversity over 0.8", f"{diversity:.2f}", diversity > 0.8))
        rows.append((f"{name}: 12 slots read", f"{slots:.0f}", slots >= 12))
        if not suffix:
            for control, difference in read_back(runs, arm).items():
                rows.append((f"{arm}: reads back better than {control}", str(difference), difference.shows("lower")))
if rows:
    bad_news = targets(rows)
else:
    bad_news = ""
    say("Not run: none of R1–R3.")

# %% [markdown]
# ## Side by side
#
# Means over seeds, and then differences paired by seed.

# %%
further = ["n_writes", *panels, "readback_error_scrambled", "readback_error_fitted", "ms_per_tick"]
show(summary.means(further).rename(index=LABELS, columns=in_words))
deltas = runs.groupby("arm", sort=False).action_class_entropy_delta.agg(lambda delta: str(Difference.of(delta)))
show(deltas.rename(index=LABELS).to_frame("entropy of actions, with sleep − without"))

pairs = [(arm, "A0") for arm in ("A1", "A2", "A3", "A_neg", "A0_orthogonal")] + [("A2_orthogonal", "A2")]
pairs += [("R2", "R0"), ("R2", "R1"), ("R3", "R1")]
ablations = [arm for arm in summary.arms if not any(arm in pair for pair in pairs)]
summary.differences(pairs + [(arm, "R2") for arm in ablations], ["readback_error", "attn_entropy_mean"])

# %% [markdown]
# ## Beside the published run
#
# Seeds 42 / 43 / 44 of the original 418d (REE, Daniel Golden, Latent Fields). Our testbed shares its sizes and schedule
# but not its random numbers, so compare the pattern: in each run one slot takes every write, or all slots become equal.

# %%
PUBLISHED = {
    "n_writes": ["0 / 0 / 0", "1336 / 1338 / 1244", "1369 / 1371 / 1277", "2705 / 2709 / 2521"],
    "slot_diversity": ["0.191 / 0.198 / 0.208", "0.466 / 3e-5 / 4e-6", "0.467 / 0.580 / 5e-6", "0.464 / 3e-5 / 4e-6"],
    "attn_entropy_mean": [
        "2.773 / 2.773 / 2.773",
        "2.734 / 2.773 / 2.773",
        "2.733 / 2.758 / 2.773",
        "2.731 / 2.773 / 2.773",
    ],
    "action_class_entropy": ["0 / 0 / 0", "0 / 0.139 / 0.643", "0 / 0.693 / 0.691", "0 / 0.139 / 0.433"],
}
comparable = summary.of(*DRAFTED).query("seed in [42, 43, 44]")
if len(comparable):
    ours = comparable.groupby("arm")[list(PUBLISHED)].agg(lambda seeds: " / ".join(f"{value:.4g}" for value in seeds))
    theirs = pd.DataFrame(PUBLISHED, index=list(DRAFTED)).loc[ours.index]
    show(pd.concat({"here": ours, "published": theirs}).swaplevel().sort_index().rename(columns=in_words))
else:
    say("Not run: no drafted arm on those seeds.")

# %% [markdown]
# ## Runs

# %%
summary.every_run()
sentences = []
if recommended:
    arm = next(arm for arm, mode in REPAIRED.items() if mode == recommended)
    others = ", ".join(f"{mode} {harm[mode]:.3f}" for mode in WRITE_MODES if mode != recommended)
    sentences.append(
        f"Recommendation: {recommended}, on the repaired memory. Here it reads a state back with error "
        f"{error[arm]:.2f}, against {error['R0']:.2f} if never written. In another study, cued-world, it takes "
        f"{harm[recommended]:.3f} harm a tick ({others})."
    )
    if gentler := [mode for mode in working if harm[mode] < harm[recommended]]:
        sentences.append(f"Mode {gentler[0]} takes less, but not by enough to be worth its writes.")
    if absent := [mode for arm, mode in REPAIRED.items() if not summary.has(arm)]:
        sentences.append(f"Not run here, and so not considered: {', '.join(absent)}.")
elif summary.has("R0") and len(summary.of("R1", "R2", "R3")) and runs.seed.nunique() >= MIN_SEEDS:
    sentences.append("None can be recommended: no mode clearly reads a state back better than both controls.")
else:
    errors = ", ".join(f"{LABELS.get(arm, arm)} {value:.2f}" for arm, value in error.items())
    sentences.append(f"Read-back error, where 1 is guessing: {errors}.")
    sentences.append(f"A recommendation needs R0 and a repaired writing arm on {MIN_SEEDS} seeds, which were not run.")
if drafted := [arm for arm in DRAFTED if arm in judged]:
    passing = sum(all(judged[arm].values()) for arm in drafted)
    sentences.append(f"{passing} of {len(drafted)} drafted arms meet the specification's criteria.")
if by_rule.get("repaired") == "off":
    sentences.append("R0 meets them without ever being written, so we do not follow the rule that rests on them.")
summary.verdict(*sentences, bad_news)
