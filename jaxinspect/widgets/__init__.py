"""The panel: its data, its JavaScript and CSS, and its two hosts, a widget and a page."""
