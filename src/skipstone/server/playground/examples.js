// What the Example menu fills in. The first is shown when the page opens.

const EXAMPLES = {
  "JSON": {
    mode: "chat",
    prompt: "Turn this into JSON.\n\nThe Northern Star, skippered by Ada Lindqvist, reached " +
      "Port Ellen on 2031-04-18 with a crew of 12. She carried smoked herring and " +
      "seed potatoes, and was on time.",
    kind: "json",
    constraint: `{
  "type": "object",
  "properties": {
    "ship": {"type": "string"},
    "skipper": {"type": "string"},
    "port": {"type": "string"},
    "arrival": {"type": "string", "format": "date"},
    "crew_size": {"type": "integer", "maximum": 99},
    "cargo": {"type": "array", "maxItems": 3,
              "items": {"type": "string"}},
    "on_time": {"type": "boolean"}
  },
  "required": ["ship", "skipper", "port", "cargo",
               "arrival", "crew_size", "on_time"],
  "additionalProperties": false
}`,
  },
  "Captures": {
    mode: "raw",
    prompt: "A field guide to the birds of the coast.\n\nBird: Puffin\n",
    kind: "grammar",
    constraint: String.raw`start: "Size:" size "\nEats:" diet "\nFact:" fact
diet: food "," food

size[capture]: " small" | " medium" | " large"
food[capture="__LIST_APPEND:food"]: / [a-z]{3,12}/
fact[capture, stop=".", max_tokens=30]: /[^\n]*/`,
  },
  "Drafts": {
    mode: "chat",
    prompt: "Repeat this text, but change Monday to Friday.\n\nThe ferry leaves the north pier " +
      "at seven on Monday, calls at both islands, and returns before dark if the weather holds.",
    kind: "",
  },
  "Regex": {
    mode: "raw",
    prompt: "The first people landed on the Moon on",
    kind: "regex",
    constraint: String.raw` [A-Z][a-z]{2,8} \d{1,2}, \d{4}\.`,
  },
  "Plain chat": { mode: "chat", prompt: "Why does a flat stone skip on water?", kind: "" },
};
