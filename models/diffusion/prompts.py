"""From a subject to the texts that guide diffusion (supplement D.1), with text-guided debiasing."""

import re
import tomllib
from collections.abc import Sequence
from importlib.resources import files
from typing import Annotated

from pydantic import AfterValidator

from podia.config import Config
from podia.errors import InputError

PAPER_TEMPLATE = "a FHD photo of a face of {}"
MAX_WORDS = 75  # CLIP reads no more tokens than this

_PAPER = tomllib.loads((files(__package__) / "paper_prompts.toml").read_text(encoding="utf-8"))
_JOINERS = re.compile("[\u200c\u200d]")  # invisible, but part of Persian words and of emoji
_COMPLETE = re.compile(r"\b(photo|render) of\b", re.IGNORECASE)


def _has_a_slot(template: str) -> str:
    if "{}" not in template:
        raise ValueError("it needs {} where the subject goes")
    return template


Template = Annotated[str, AfterValidator(_has_a_slot)]


class PromptConfig(Config):
    template: Template = PAPER_TEMPLATE
    """With the paper's template, "Horse", "SpongeBob" and the rest of Table S2 stand for its full prompts."""
    vocabulary: tuple[str, ...] = ()
    """If the models know only a few words, those words. All others are dropped."""

    def texts(self, prompt: str, subclasses: Sequence[str] = (), debias: bool = False) -> list[str]:
        """The texts that share the target set equally: one, or one a subclass."""
        prompt = _tidy(prompt)
        if debias and not subclasses:
            subclasses = self._paper_subclasses(prompt)
        return list(dict.fromkeys(self._text(_tidy(subject)) for subject in subclasses or [prompt]))

    def _text(self, subject: str) -> str:
        text = _PAPER["short_names"].get(subject.lower(), subject) if self.template == PAPER_TEMPLATE else subject
        if not _COMPLETE.search(text):
            text = self.template.replace("{}", text)
        if not self.vocabulary:
            return text
        if not self._known_words(subject):
            raise InputError(f"These models know nothing in {subject!r}. They know: {', '.join(self.vocabulary)}.")
        return self._known_words(text)

    def _known_words(self, text: str) -> str:
        return " ".join(dict.fromkeys(word for word in re.findall(r"\w+", text.lower()) if word in self.vocabulary))

    def _paper_subclasses(self, prompt: str) -> list[str]:
        name = re.sub(r"^(an?|the) ", "", prompt.lower())
        name = "human face" if name in ("human", "person") else name
        if name not in _PAPER["subclasses"]:
            known = ", ".join(_PAPER["subclasses"])
            raise InputError(
                f"The paper has no subclasses for {prompt!r}, only for: {known}. Give your own with --subclass."
            )
        usable = [text for text in _PAPER["subclasses"][name] if not self.vocabulary or self._known_words(text)]
        if len({self._text(text) for text in usable}) < 2:
            raise InputError(
                f"These models cannot tell the paper's subclasses of {prompt!r} apart. Leave out --debias."
            )
        return usable


def _tidy(subject: str) -> str:
    words = subject.split()
    if not words:
        raise InputError('A prompt or subclass is empty. Name a subject, such as "a horse".')
    if len(words) > MAX_WORDS:
        raise InputError(
            f"The prompt has {len(words)} words, too long for the text encoder's {MAX_WORDS} tokens. Shorten it."
        )
    if not _JOINERS.sub("", text := " ".join(words)).isprintable():
        raise InputError(f"The prompt {text!r} holds a control character or undecodable bytes. Type it again.")
    return text
