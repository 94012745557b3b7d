"""The heatmap as a plotly figure, as an HTML table and as text, all in the same `styles`."""
