"""What all the runs of one engine share."""

from collections import Counter
from dataclasses import dataclass, field

from vllm_aici.config import Config
from vllm_aici.core.admission import Admission
from vllm_aici.core.checks import Checks
from vllm_aici.core.drafts.layouts import Layouts
from vllm_aici.core.drafts.price import Price
from vllm_aici.vocabulary import Vocabulary


@dataclass
class Context:
    config: Config
    vocabulary: Vocabulary
    max_model_len: int
    counts: Counter[str] = field(default_factory=Counter)  # for metrics

    def __post_init__(self) -> None:
        self.admission = Admission(self.config)
        self.checks = Checks(self.vocabulary)
        self.layouts = Layouts()
        self.price = Price()  # of drafts, which a back end that checks them keeps up to date
        self.pad_token = self.vocabulary.tokenize(" ")[0]

    @property
    def num_sequences(self) -> int:
        return self.admission.live
