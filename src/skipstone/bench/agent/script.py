"""The conversation: a coding agent fixes two bugs in a small project, in 20 turns.

Reads, searches and edits run on the project's files in memory, so their results are consistent.
"""

import json
import re
from typing import Any

from skipstone.bench.agent.opening import INSTRUCTIONS
from skipstone.chat.history import Message

_STOCK, _ORDERS, _PRICING = (f"stockroom/{name}.py" for name in ("stock", "orders", "pricing"))
_TESTS, _CHANGELOG = "tests/test_orders.py", "CHANGELOG.md"
_FILES = {
    _STOCK: '''\
"""How much of each SKU is on the shelves, and how much is promised to orders."""

from collections import Counter


class StockError(Exception):
    pass


class Stock:
    def __init__(self, on_hand: dict[str, int]) -> None:
        self.on_hand = Counter(on_hand)
        self.reserved = Counter()

    def available(self, sku: str) -> int:
        return self.on_hand[sku] - self.reserved[sku]

    def reserve(self, sku: str, quantity: int) -> None:
        if quantity > self.available(sku):
            raise StockError(f"Only {self.available(sku)} of {sku} left")
        self.reserved[sku] += quantity

    def release(self, sku: str, quantity: int) -> None:
        self.reserved[sku] -= quantity

    def ship(self, sku: str, quantity: int) -> None:
        self.release(sku, quantity)
        self.on_hand[sku] -= quantity
''',
    _ORDERS: '''\
"""Placing, cancelling and shipping orders."""

from dataclasses import dataclass
from decimal import Decimal

from stockroom.pricing import order_total
from stockroom.stock import Stock, StockError


@dataclass
class Order:
    customer: str
    lines: dict[str, int]
    total: Decimal
    state: str = "open"


def place(stock: Stock, customer: str, lines: dict[str, int]) -> Order:
    if not lines:
        raise StockError("An order needs at least one line")
    for sku, quantity in lines.items():
        stock.reserve(sku, quantity)
    return Order(customer, lines, order_total(lines))


def cancel(stock: Stock, order: Order) -> None:
    if order.state != "open":
        raise StockError(f"The order is already {order.state}")
    for sku, quantity in order.lines.items():
        stock.release(sku, quantity)
    order.state = "cancelled"


def ship(stock: Stock, order: Order) -> None:
    if order.state != "open":
        raise StockError(f"The order is already {order.state}")
    for sku, quantity in order.lines.items():
        stock.ship(sku, quantity)
    order.state = "shipped"
''',
    _PRICING: '''\
"""List prices and bulk discounts."""

from decimal import Decimal

CENT = Decimal("0.01")
PRICES = {"BOLT-M8": Decimal("0.35"), "NUT-M8": Decimal("0.15"), "HINGE-75": Decimal("4.20")}
DISCOUNTS = [(1000, Decimal("0.10")), (100, Decimal("0.05"))]


def discount(quantity: int) -> Decimal:
    return next((rate for least, rate in DISCOUNTS if quantity >= least), Decimal(0))


def order_total(lines: dict[str, int]) -> Decimal:
    total = Decimal(0)
    for sku, quantity in lines.items():
        unit = (PRICES[sku] * (1 - discount(quantity))).quantize(CENT)
        total += unit * quantity
    return total
''',
    _TESTS: """\
import pytest

from stockroom import orders
from stockroom.stock import Stock, StockError


@pytest.fixture
def stock():
    return Stock({"BOLT-M8": 500, "NUT-M8": 40})


def test_cancelling_frees_the_stock(stock):
    order = orders.place(stock, "Okafor", {"BOLT-M8": 120})
    orders.cancel(stock, order)
    assert stock.available("BOLT-M8") == 500
""",
    _CHANGELOG: """\
# Changelog

## Unreleased

## 0.4.0
- Orders of 100 or more of a SKU get a discount.
""",
}


class _Conversation:
    def __init__(self) -> None:
        self.files = dict(_FILES)
        self.messages: list[Message] = [{"role": "system", "content": INSTRUCTIONS}]

    def say(self, role: str, text: str) -> None:
        self.messages.append({"role": role, "content": text})

    def call(self, text: str, name: str, result: str, **arguments: Any) -> None:
        call_id = f"call{len(self.messages):05}"
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": call_id, "type": "function", "function": function}
        self.messages.append({"role": "assistant", "content": text, "tool_calls": [call]})
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": result})

    def read(self, text: str, path: str) -> None:
        self.call(text, "read_file", self.files[path], path=path)

    def search(self, text: str, pattern: str) -> None:
        matches = [
            f"{path}:{number}: {line.strip()}"
            for path, content in self.files.items()
            for number, line in enumerate(content.splitlines(), 1)
            if re.search(pattern, line)
        ]
        self.call(text, "search", "\n".join(matches), pattern=pattern)

    def edit(self, text: str, path: str, old: str, new: str) -> None:
        before, after = self.files[path].split(old)  # Raises unless it occurs exactly once.
        self.files[path] = before + new + after
        self.call(text, "edit_file", f"Edited {path}.", path=path, old_text=old, new_text=new)

    def write(self, text: str, path: str, content: str) -> None:
        self.files[path] = content
        self.call(text, "write_file", f"Created {path}.", path=path, content=content)

    def run_tests(self, text: str, output: str) -> None:
        self.call(text, "run_command", output, command="pytest -q")


def conversation() -> list[Message]:
    """Every message, in OpenAI's form. Each of the assistant's is one turn."""
    chat = _Conversation()
    _fix_reservations(chat)
    _fix_rounding(chat)
    return chat.messages


def _fix_reservations(chat: _Conversation) -> None:
    attached = "".join(f"\n\n{path}:\n```python\n{_FILES[path]}```" for path in (_ORDERS, _STOCK))
    chat.say(
        "user",
        "The warehouse says that bolts show as unavailable although the shelf is full and no open "
        "order has them. It seems to start after an order is refused because another of its items "
        f"has run out. Can you find out why, and fix it?{attached}",
    )
    chat.search("I'll check who else reserves and releases stock.", r"\.(reserve|release)\(")
    chat.call(
        "`place` reserves line by line, so a refusal leaves the earlier lines reserved.",
        "update_plan",
        "Plan updated.",
        plan="[>] Reproduce it in a test\n[ ] Reserve all lines or none\n[ ] Update the changelog",
    )
    chat.read("", _TESTS)
    last_test = "def test_cancelling_frees_the_stock(stock):\n"
    chat.edit(
        "First, a test that shows the leak.",
        _TESTS,
        last_test,
        "def test_a_refused_order_reserves_nothing(stock):\n"
        '    with pytest.raises(StockError, match="NUT-M8"):\n'
        '        orders.place(stock, "Lindqvist", {"BOLT-M8": 200, "NUT-M8": 200})\n'
        f'    assert stock.available("BOLT-M8") == 500\n\n\n{last_test}',
    )
    chat.run_tests(
        "",
        "F.\nFAILED tests/test_orders.py::test_a_refused_order_reserves_nothing\n"
        '>       assert stock.available("BOLT-M8") == 500\nE       assert 300 == 500\n'
        "1 failed, 1 passed in 0.04s\nExit status 1",
    )
    chat.edit(
        "That reproduces it. I'll check every line before reserving any.",
        _STOCK,
        "    def reserve(self, sku: str, quantity: int) -> None:\n"
        "        if quantity > self.available(sku):\n"
        '            raise StockError(f"Only {self.available(sku)} of {sku} left")\n'
        "        self.reserved[sku] += quantity\n",
        "    def reserve(self, lines: dict[str, int]) -> None:\n"
        "        for sku, quantity in lines.items():\n"
        "            if quantity > self.available(sku):\n"
        '                raise StockError(f"Only {self.available(sku)} of {sku} left")\n'
        "        self.reserved.update(lines)\n",
    )
    chat.edit(
        "Pricing can fail too, so it has to come before the reservation.",
        _ORDERS,
        "    for sku, quantity in lines.items():\n        stock.reserve(sku, quantity)\n"
        "    return Order(customer, lines, order_total(lines))\n",
        "    total = order_total(lines)\n    stock.reserve(lines)\n"
        "    return Order(customer, lines, total)\n",
    )
    chat.run_tests("", "..\n2 passed in 0.03s\nExit status 0")
    chat.read("", _CHANGELOG)
    heading = "## Unreleased\n"
    chat.edit("", _CHANGELOG, heading, f"{heading}- A refused order no longer holds any stock.\n")
    chat.say(
        "assistant",
        "Fixed. `place` reserved an order's lines one at a time, so when a later line was short, "
        "the earlier ones stayed reserved with no order to release them. `Stock.reserve` now takes "
        "the whole order and checks it first. The new test failed before the change and passes "
        "now. Reservations that have already leaked need clearing by hand.",
    )


def _fix_rounding(chat: _Conversation) -> None:
    chat.say(
        "user",
        "Thanks. One more: accounting billed 250 bolts at 83.13, but our total for that order was "
        "82.50. Which is right? If it's us, fix it and commit both changes.",
    )
    chat.read("I'll look at how the total is worked out.", _PRICING)
    chat.write(
        "Accounting is right: we round the discounted unit price, 0.3325, down to 0.33.",
        "tests/test_pricing.py",
        "from decimal import Decimal\n\nfrom stockroom.pricing import order_total\n\n\n"
        "def test_the_total_is_rounded_once():\n"
        '    assert order_total({"BOLT-M8": 250}) == Decimal("83.13")\n',
    )
    chat.edit(
        "",
        _PRICING,
        "        unit = (PRICES[sku] * (1 - discount(quantity))).quantize(CENT)\n"
        "        total += unit * quantity\n    return total\n",
        "        total += PRICES[sku] * (1 - discount(quantity)) * quantity\n"
        "    return total.quantize(CENT, ROUND_HALF_UP)\n",
    )
    chat.call(
        "",
        "diagnostics",
        f"{_PRICING}:18:33: error: Undefined name `ROUND_HALF_UP`",
        path=_PRICING,
    )
    chat.edit(
        "I missed the import.",
        _PRICING,
        "from decimal import Decimal\n",
        "from decimal import ROUND_HALF_UP, Decimal\n",
    )
    chat.run_tests("", "...\n3 passed in 0.04s\nExit status 0")
    entry = "- A refused order no longer holds any stock.\n"
    chat.edit("", _CHANGELOG, entry, f"{entry}- Totals are rounded once, as on the invoice.\n")
    chat.call(
        "",
        "git_commit",
        "[main 4be91c7] 6 files changed",
        message="Fix leaked reservations and rounded totals\n\nA refused order kept its earlier "
        "lines reserved, and rounding each unit price made bulk orders differ from their invoices.",
    )
    chat.say(
        "assistant",
        "Accounting was right. We rounded each discounted unit price to a cent before multiplying, "
        "which lost a quarter of a cent on every bolt. The total is now rounded once, half up, and "
        "comes to 83.13. All three tests pass, and both fixes are committed as 4be91c7. Orders "
        "that are already placed keep their old totals.",
    )
