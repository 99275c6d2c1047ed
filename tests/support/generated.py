"""Made-up translations with their references, and a miniature WordNet."""

import random

from tests.support.helpers import NOUNS, VERBS

SYNSETS = {
    "noun": [["cat", "puss"], ["dog", "hound", "domestic_dog"], ["river", "stream"]],
    "verb": [["see", "watch"]],
    "adj": [["big", "huge"]],
    "adv": [],
}


def translations(count, seed=0, words=(*NOUNS, *VERBS, "the", "is", ",", "puss", "hound", "stream", "cats", "see")):
    """Candidates, and for each one to three references that share some of its words."""
    draw = random.Random(seed)

    def varied(sentence):
        kept = [word if draw.random() < 0.7 else draw.choice(words) for word in sentence if draw.random() < 0.9]
        return " ".join([*kept, draw.choice(words), "."])

    sentences = [draw.choices(words, k=draw.randint(1, 10)) for _ in range(count)]
    return list(map(varied, sentences)), [[varied(each) for _ in range(draw.randint(1, 3))] for each in sentences]


def write_wordnet(folder, for_nltk=False):
    """As Debian lays it out, or with the two further files that NLTK's own reader asks for."""
    folder.mkdir(parents=True)
    for kind, synsets in SYNSETS.items():
        data, index, letter = "  1 WordNet 0.1 Copyright nobody\n", "", "r" if kind == "adv" else kind[0]
        for lemmas in synsets:
            index += "".join(f"{lemma} {letter} 1 0 1 0 {len(data):08}\n" for lemma in lemmas)
            listed = " ".join(f"{lemma} 0" for lemma in lemmas)
            data += f"{len(data):08} 05 {letter} {len(lemmas):02x} {listed} 000 | a gloss\n"
        for name, text in {f"data.{kind}": data, f"index.{kind}": index, f"{kind}.exc": ""}.items():
            (folder / name).write_text(text)
    if for_nltk:
        (folder / "lexnames").write_text("".join(f"{number:02}\tkind.{number}\t1\n" for number in range(45)))
        (folder / "index.sense").write_text("")
    return folder
