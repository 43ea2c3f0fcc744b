"""The stage `report`: one page about the whole run."""
