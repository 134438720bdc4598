"""The lossy acceptance rule: an `Arbiter` may keep a draft in place of the target's token."""

from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from spd.speculation.drafter import Arbiter, Round, Wanted
from spd.speculation.policies.base import Review, Verdict
from spd.speculation.tree import Node


@dataclass
class Overruling(Review):
    """Lets an arbiter keep drafts that differ from the target's tokens. It works only for chains of drafts.

    The verdicts after a kept draft stay valid, because the target computed them with that draft as its input.
    """

    arbiter: Arbiter

    def revise(self, verified: Wanted, verdicts: dict[Node, Verdict]) -> None:
        rounds, chains = [], []
        for tree, pairs in groupby(verified, itemgetter(0)):
            nodes = [node for _, node in pairs]
            drafts = [node.token for node in nodes[1:]]
            chain = [verdicts[node] for node in nodes[:-1]]
            choices = [verdict.token for verdict in chain]
            if drafts != choices:
                rounds.append(Round(tree, drafts, choices, [verdict.draft_logprob for verdict in chain]))
                chains.append(chain)
        for each, chain, kept in zip(rounds, chains, self.arbiter.arbitrate(rounds), strict=True):
            for draft, logprob, verdict, keep in zip(each.drafts, each.logprobs, chain, kept, strict=True):
                if keep and draft != verdict.token:
                    verdict.token = draft
                    verdict.logprob = logprob
                    verdict.overruled = True
