"""The colours that plots and the page share. Categories use Paul Tol's, made for colour-blind readers."""

LEVELS = {
    "allocated_bytes": "#2563a8",
    "active_bytes": "#228833",
    "reserved_bytes": "#777777",
    "peak_bytes": "#d9642c",
    "rss_bytes": "#7a4b94",
    "duration_s": "#3d8c7e",
    "median_s": "#1f5c52",
}
# In stacking order: what lives longest lies lowest, so that the bands stay flat.
CATEGORIES = {
    "other": "#cccccc",
    "parameter": "#4477aa",
    "buffer": "#332288",
    "optimizer": "#88ccee",
    "communication": "#aa4499",
    "input": "#999933",
    "gradient": "#44aa99",
    "activation": "#ddcc77",
    "temporary": "#cc6677",
    "workspace": "#882255",
}
PHASES = {"forward": "#eaf2fb", "backward": "#fdf0e6", "recompute": "#f3e3f5", "optimizer": "#ebf6ec"}
UNDER_CURVE = "#cfdff2"
ALERT = "#b3261e"
RUNS = (LEVELS["allocated_bytes"], LEVELS["peak_bytes"])
