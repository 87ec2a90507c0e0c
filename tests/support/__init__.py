"""What the tests share: tiny models, real engines and servers, and the oracle."""
