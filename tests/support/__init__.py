"""What the tests share: back ends, problems, the reference and the accuracy bound."""
