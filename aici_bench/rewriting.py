"""A file of 60 lines, and a request to write it again with three changes."""

FILE = '''"""A shopping cart."""

from dataclasses import dataclass

TAX = 0.19
SHIPPING = 5
MAX_ITEMS = 50


@dataclass
class Item:
    name: str
    price: float
    count: int = 1


class Cart:
    def __init__(self):
        self.items = {}
        self.discount = 0

    def add(self, item):
        if len(self.items) >= MAX_ITEMS:
            raise ValueError("the cart is full")
        self.items[item.name] = item

    def remove(self, name):
        del self.items[name]

    def clear(self):
        self.items.clear()

    def subtotal(self):
        total = 0
        for item in self.items.values():
            total += item.price * item.count
        return total

    def shipping(self):
        if self.subtotal() > 100:
            return 0
        return SHIPPING

    def total(self):
        net = self.subtotal() - self.discount
        return net * (1 + TAX) + self.shipping()


def receipt(cart):
    lines = sorted(cart.items)
    lines.append(f"Total: {cart.total():.2f}")
    return "\\n".join(lines)


def main():
    cart = Cart()
    cart.add(Item("tea", 3.5, 2))
    cart.add(Item("mug", 8))
    print(receipt(cart))
    return 0
'''
QUESTION = (
    f"```python\n{FILE}```\n\nWrite the whole file again. "
    "Set TAX to 0.21, ship for free above 80, and sell coffee in place of tea."
)
# What the simulated device replies.
REPLY = "```python\n{}```".format(
    FILE.replace("0.19", "0.21").replace("> 100", "> 80").replace('"tea"', '"coffee"')
)
MAX_TOKENS = 500
