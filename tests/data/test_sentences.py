import pytest
from hypothesis import given
from hypothesis import strategies as st

from jbert.data.sentences import MAX_SENTENCE_CHARACTERS, split_sentences

THAI = "วันนี้อากาศดีมากและพวกเราทุกคนออกไปเดินเล่นที่สวนสาธารณะใกล้บ้านด้วยกันตั้งแต่เช้า"


@pytest.mark.parametrize(
    ("gap", "sentences"),
    [
        (" ", ["Dr. Lee met J. R. Ito in the U.S. Senate.", "It cost $3.50, e.g. for tea!", '"Why?" she asked.']),
        (" ", ['He said "Stop."', "(Nobody did.)", "See No. 5.", "The answer was no.", "Then he left.[3]", "Fine."]),
        (" ", ["1. Everyone may rest.", "It ended in 1945.", "1946 was calmer."]),
        (" ", ["all lower case here.", "it still splits."]),
        (" ", ["¿Dónde está?", "¡Aquí!", "Él llegó."]),
        (" ", ["Это дом.", "Он большой."]),
        (" ", ["Πού είσαι\u037e", "Είμαι εδώ."]),
        (" ", ["ეს არის NATO სახლი.", "ის დიდია."]),
        (" ", ["أين أنت؟", "أنا هنا.", "یہ گھر ہے۔", "وہ بڑا ہے۔"]),
        (" ", ["ܗܢܐ ܒܝܬܐ.", "ܗܘ ܪܒܐ."]),
        (" ", ["यह घर है।", "वह बड़ा है।"]),
        (" ", ["ਇਹ ਘਰ ਹੈ।", "આ ઘર છે.", "ഇത് വീടാണ്.", "ഇത് വലുതാണ്."]),
        (" ", ["이것은 집이다.", "그것은 크다."]),
        (" ", ["ꕉꕜꕮ ꔔꘋ ꕞ.", "ⵉⵎⴷⴰⵏⴻⵏ ⴷ.", "ꕙꔤ ꗞꗢ꘎"]),
        (" ", ["ཁྱིམ་ཡིན། །", "ཆེན་པོ་རེད།"]),
        (" ", [THAI, THAI + " ๆ"]),
        ("", ["这是房子。", "他说：“很大！”", "是吗?", "是的。"]),
        ("", ["これは家です。", "「大きい。」", "３．５倍です。"]),
        ("", ["ꊿꑞꂷꉬꂿ，ꀋꉬꀐ。", "ꐚꁦꄹ。"]),
    ],
)
def test_sentences_in_many_scripts(gap, sentences):
    assert split_sentences(gap.join(sentences)) == sentences


def test_a_run_with_no_mark_is_cut_between_words_or_letters_and_not_before_a_combining_mark():
    assert {word for part in split_sentences("word " * 900) for word in part.split()} == {"word"}
    parts = split_sentences("ก" + "ทิ" * 900)
    assert len(parts) == 2
    assert parts[1].startswith("ท")


@given(st.lists(st.text(max_size=8) | st.sampled_from([*'. ! 。 । ། \n " ) Dr A'.split(" "), " ", THAI, "x" * 700])))
def test_nothing_but_white_space_is_lost(parts):
    text = "".join(parts)
    sentences = split_sentences(text)
    assert "".join("".join(sentences).split()) == "".join(text.split())
    assert all(sentence == sentence.strip() and 0 < len(sentence) <= MAX_SENTENCE_CHARACTERS for sentence in sentences)
