"""Renders the metrics of an error analysis, with the picture that suits each output's task."""

import numpy as np

from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.inference.evaluation.metrics import as_html, class_table, short_name, summary_table
from convnet.reports.chart import scatter
from convnet.reports.confusion import confusion_matrix
from convnet.reports.error_analysis import ErrorAnalysis
from convnet.reports.markup import Content, Markup, note, tag
from convnet.reports.samples import mask_cards
from convnet.support.errors import ConvnetError


def evaluation_section(network: Network, analysis: ErrorAnalysis) -> Content:
    parts: list[Content] = [note(f"Scored {analysis.extent}, without augmentation.")]
    for layer in network.outputs:
        parts += [tag("h3", layer.name) if network.outputs[1:] else "", _output(layer, analysis)]
    return parts


def _output(layer: Layer, analysis: ErrorAnalysis) -> Content:
    try:
        metrics = analysis.scorers[layer].metrics()
    except ConvnetError as error:
        return note(str(error))
    summary = summary_table(metrics)
    headlines = zip(summary.header, summary.rows[0], strict=True)
    tables = [tag("div", Markup(as_html(class_table(metrics))), class_="wide")]
    if "confusion_matrix" in metrics:
        tables.append(tag("div", confusion_matrix(metrics["confusion_matrix"], metrics["classes"], layer.has_masks)))
    parts: list[Content] = [
        tag("dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in headlines), class_="headlines"),
        tag("div", tables, class_="beside"),
    ]
    if layer.has_masks:
        parts += [tag("h3", "Masks"), note("These samples are chosen at random.")]
        parts.append(mask_cards(layer, analysis.examples[layer]))
    if points := analysis.points[layer]:
        by_output = zip(metrics["per_output"], np.transpose(points), strict=False)
        charts = (scatter(short_name(name), true, predicted) for name, (true, predicted) in by_output)
        parts.append(tag("div", charts, class_="charts"))
    return parts
