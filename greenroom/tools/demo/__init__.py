"""`greenroom demo`: one real model, served three ways."""
