"""An environment with a simulated user: a customer who says how many they want only when they are asked."""

import random
import re


class Shop:
    def reset(self, **record: object) -> None:
        self.count = random.randint(11, 99)
        self.has_asked = False
        self.has_confirmed = False

    def respond(self, text: str) -> str | None:
        """Returns the customer's next turn, or None when they leave."""
        if self.has_asked:
            self.has_confirmed = re.findall(r"\d+", text) == [str(self.count)]
            return None
        self.has_asked = text.rstrip().endswith("?")
        return f"I need {self.count} of them." if self.has_asked else None

    def get_reward(self) -> float:
        return 0.5 * self.has_asked + 0.5 * self.has_confirmed
