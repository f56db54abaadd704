"""Small programs for each form of the language, with inputs and their exact results in plain NumPy."""

from tests.harness.forms.bits import BITS
from tests.harness.forms.loops import LOOPS
from tests.harness.forms.ragged import RAGGED
from tests.harness.forms.ranks import RANKS
from tests.harness.forms.updates import ASSIGNMENTS, UPDATES

FORMS = BITS | ASSIGNMENTS | UPDATES | RAGGED | RANKS | LOOPS
