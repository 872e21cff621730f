"""The closed word lists. Stored corpora hold places in these lists, and no word has two jobs."""

from dataclasses import dataclass
from typing import Self


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


@dataclass(frozen=True)
class Verb:
    base: str
    present: str
    past: str
    participle: str
    gerund: str

    @classmethod
    def of(cls, entry: str) -> Self:
        """`entry` is a regular verb's base, or base:past:participle:gerund."""
        base, *irregular = entry.split(":")
        if base.endswith("y") and base[-2] not in "aeiou":
            present, past = base[:-1] + "ies", base[:-1] + "ied"
        else:
            present = base + ("es" if base.endswith(("s", "x", "sh", "ch")) else "s")
            past = base.removesuffix("e") + "ed"
        return cls(base, present, *(irregular or (past, past, base.removesuffix("e") + "ing")))


def _concepts(text: str) -> tuple[tuple[Verb, ...], ...]:
    return tuple(tuple(map(Verb.of, concept.split("/"))) for concept in text.split())


# In alphabetical order, so that comparing two indices compares the names.
NAMES = _words("""
    Aaron Ada Ahmed Aiko Alice Amara Anna Arjun Beatrice Ben Bianca Boris Bruno Camila Carlos Chen Chloe
    Clara Daniel Daria David Diego Dora Edgar Elena Emil Emma Esther Farid Fatima Felix Fiona Freya Gabriel
    Gemma George Greta Hana Hassan Helen Henry Hugo Ida Igor Ines Isaac Ivan Jamal Jane Jonas Julia Karim
    Kate Kenji Kofi Lars Laura Leila Leo Lucy Marco Maria Mei Milo Nadia Nina Noah Nora Olga Oliver Omar
    Oscar Pablo Paula Peter Priya Quentin Rachel Ravi Rita Rosa Samuel Sara Simon Sofia Tariq Tessa Thomas
    Uma Ursula Vera Victor Walter Wanda Xavier Yara Yusuf Zara Zeno Zoe
""")

# The first synonym of a concept is the canonical one.
SOCIAL_VERBS = _concepts("""
    help/assist/aid greet/welcome/salute praise/commend/applaud scold/rebuke/reprimand follow/trail
    call/phone/telephone teach:taught:taught:teaching/instruct/tutor warn/caution/alert frighten/scare/startle
    trick/deceive/fool comfort/console/soothe mock/ridicule hire/employ protect/defend/guard
    forgive:forgave:forgiven:forgiving/pardon annoy/irritate question/interrogate rescue/save
    hug:hugged:hugged:hugging/embrace avoid/shun:shunned:shunned:shunning
""")
HANDLING_VERBS = _concepts("""
    carry/transport/haul buy:bought:bought:buying/purchase repair/mend/fix
    hide:hid:hidden:hiding/conceal throw:threw:thrown:throwing/toss/hurl break:broke:broken:breaking/smash
    lift/raise/hoist wash/clean inspect/examine/check make:made:made:making/produce
    steal:stole:stolen:stealing/pilfer find:found:found:finding/discover collect/gather
    choose:chose:chosen:choosing/select/pick push/shove pull/drag:dragged:dragged:dragging
    lose:lost:lost:losing/misplace decorate/adorn show:showed:shown:showing/display count/tally
""")
VERBS = SOCIAL_VERBS + HANDLING_VERBS

OBJECTS = tuple(
    tuple(pair.split("/"))
    for pair in _words("""
        boxes/crates cups/mugs bags/sacks rugs/carpets sofas/couches stones/rocks books/volumes hats/caps
        coats/jackets plates/dishes bottles/flasks ropes/cords lamps/lanterns pictures/paintings
        bicycles/bikes cars/automobiles boats/vessels pillows/cushions blankets/quilts curtains/drapes
        buckets/pails barrels/casks baskets/hampers shovels/spades knives/blades sticks/rods maps/charts
        flags/banners gifts/presents parcels/packages toys/playthings coins/tokens jewels/gems chairs/seats
        tables/desks cupboards/cabinets jugs/pitchers pans/skillets pots/cauldrons gloves/mittens
        scarves/shawls sweaters/jumpers dresses/gowns cloaks/capes wallets/purses chests/trunks
        carts/wagons sleds/sledges oars/paddles axes/hatchets hammers/mallets wrenches/spanners
        torches/flashlights candles/tapers clocks/timepieces violins/fiddles statues/sculptures
        photos/snapshots diaries/journals leaflets/pamphlets posters/placards folders/binders
        boards/planks pipes/tubes wires/cables balls/spheres bracelets/bangles napkins/serviettes
        umbrellas/parasols backpacks/rucksacks
    """)
)
QUALITIES = _words("""
    big small heavy light old new cheap costly plain fancy dirty shiny wet dry smooth rough long short wide
    narrow thick thin round flat soft hard sturdy flimsy pretty ugly
""")
COLOURS = _words("""
    red blue green yellow black white grey brown pink purple orange golden silver beige crimson violet
    turquoise maroon amber ivory
""")
LOCATIONS = _words("""
    garden kitchen library market station harbour school office park museum church castle barn cellar attic
    hall tower factory theatre hospital hotel village forest courtyard workshop warehouse stadium palace
    garage bakery
""")
PREPOSITIONS = _words("in inside within")
FILLERS = _words("actually apparently certainly clearly evidently really obviously definitely")
MOODS = 3
NARRATORS = 20

_ONES = _words("""
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen
""")
_TENS = _words("twenty thirty forty fifty sixty seventy eighty ninety")
NUMBER_WORDS = _ONES + tuple(f"{ten}-{_ONES[one]}" if one else ten for ten in _TENS for one in range(10))
