"""Two small models, served as an ordinary OpenAI-compatible backend, so that a first run needs no key."""

from proberoute.router.prices import Price

CHEAP_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STRONG_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
REVISIONS = {
    CHEAP_MODEL: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    STRONG_MODEL: "a10cc1512eabd3dde888204e902eca88bddb4951",
}
CONTEXT_WINDOW = 8192

# Nobody bills for these. They stand ten to one, about as a provider's large and small models do.
NOMINAL_PRICES = {
    CHEAP_MODEL: Price(input=0.1, output=0.1),
    STRONG_MODEL: Price(input=1, output=1),
}
