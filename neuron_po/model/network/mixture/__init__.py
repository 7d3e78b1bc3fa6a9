"""A mixture of experts, on shapes that do not depend on the routing."""
