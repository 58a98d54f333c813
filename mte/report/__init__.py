"""Tables, plots and the HTML page. They are given plain values, and run no model."""
