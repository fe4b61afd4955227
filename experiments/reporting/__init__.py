"""The outputs of commands: printed reports, the HTML report and the prediction files."""
