//! Draws the ratios of the page's table of other shapes, so that the chart and the figures cannot part.

use std::{fmt::Write, fs};

use fairing_tests::paths;

const ROW: usize = 22;
const BARS_AT: f64 = 200.0;
const PER_UNIT: f64 = 55.0;

pub fn draw() {
    let page = fs::read_to_string(paths::source("docs/performance.md")).unwrap();
    let rows =
        page.lines().skip_while(|line| !line.starts_with("| Shape |")).skip(2).take_while(|line| !line.is_empty());
    let ratio = |row| {
        let cells: Vec<_> = str::split(row, '|').map(str::trim).collect();
        (cells[1], cells[4].trim_end_matches('x').parse::<f64>().unwrap())
    };
    let ratios: Vec<_> = rows.map(ratio).collect();
    let width = BARS_AT + PER_UNIT * ratios.iter().map(|(_, ratio)| *ratio).fold(0.0, f64::max) + 50.0;
    let (bottom, java) = (ROW * (ratios.len() + 2), BARS_AT + PER_UNIT);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0}" height="{}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/>
<text x="{BARS_AT}" y="20" font-weight="bold">Messages a second, as a multiple of tuned Java's</text>
"##,
        bottom + ROW
    );
    for ((name, ratio), y) in ratios.into_iter().zip((2 * ROW..).step_by(ROW)) {
        let (length, top) = (PER_UNIT * ratio, y - 13);
        let _ = writeln!(
            svg,
            r##"<text x="{}" y="{y}" text-anchor="end">{name}</text><rect x="{BARS_AT}" y="{top}" width="{length:.0}" height="16" fill="#4a86c5"/><text x="{:.0}" y="{y}">{ratio:.1}x</text>"##,
            BARS_AT - 8.0,
            BARS_AT + length + 6.0,
        );
    }
    let _ = writeln!(
        svg,
        r##"<path d="M{java} 28V{}" stroke="#222" stroke-dasharray="3"/><text x="{java}" y="{}" text-anchor="middle">Java</text>
</svg>"##,
        bottom - 8,
        bottom + 8
    );
    fs::write(paths::source("docs/shapes.svg"), svg).unwrap();
}
