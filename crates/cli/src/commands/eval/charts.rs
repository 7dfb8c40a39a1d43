//! Line charts and heatmaps, as SVG.

const COLOURS: [&str; 4] = ["#6b7280", "#d97706", "#2563eb", "#059669"];

pub struct Line {
    pub name: String,
    pub values: Vec<f64>,
}

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn figure(title: &str, height: usize, body: &str) -> String {
    format!(
        "<figure><figcaption>{}</figcaption><svg viewBox='0 0 440 {height}' role='img'>{body}</svg></figure>\n",
        escape(title)
    )
}

fn label(x: f64, y: f64, anchor: &str, colour: &str, text: &str) -> String {
    format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}' fill='{colour}'>{}</text>", escape(text))
}

pub fn lines(title: &str, points: &[String], lines: &[Line]) -> String {
    let most = lines
        .iter()
        .flat_map(|line| &line.values)
        .copied()
        .filter(|&value| value > 0.0)
        .reduce(f64::max)
        .unwrap_or(1.0);
    let unit = 10f64.powf((most / 4.0).log10().floor());
    let step = (most / 4.0 / unit).ceil() * unit;
    let x = |index: usize| 44.0 + 390.0 * (index as f64 + 0.5) / points.len() as f64;
    let y = |value: f64| 220.0 - 45.0 * value / step;
    let mut body = String::new();
    for value in (0..=4).map(|tick| f64::from(tick) * step) {
        body += &format!("<path d='M44 {:.1}H434' stroke='#8884'/>", y(value));
        body += &label(
            38.0,
            y(value) + 4.0,
            "end",
            "currentColor",
            &format!("{value:.*}", (-unit.log10()).max(0.0).round() as usize),
        );
    }
    for (index, point) in points.iter().enumerate().step_by(points.len().div_ceil(12).max(1)) {
        body += &label(x(index), 238.0, "middle", "currentColor", point);
    }
    for (number, (line, colour)) in lines.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let places = || line.values.iter().enumerate().map(|(index, &value)| (x(index), y(value), value));
        let path: String = places().map(|(x, y, _)| format!("{x:.1},{y:.1} ")).collect();
        body += &format!("<polyline points='{path}' fill='none' stroke='{colour}' stroke-width='2'/>");
        body.extend(places().map(|(x, y, value)| {
            format!("<circle cx='{x:.1}' cy='{y:.1}' r='3' fill='{colour}'><title>{value:.3}</title></circle>")
        }));
        body += &label(
            44.0 + 195.0 * (number % 2) as f64,
            12.0 + 15.0 * (number / 2) as f64,
            "start",
            colour,
            &format!("● {}", line.name),
        );
    }
    figure(title, 246, &body)
}

/// A square of values, shaded up to `most`.
pub fn heatmap(title: &str, names: &[String], values: &[Vec<f32>], most: f32) -> String {
    let (size, mut body) = (400.0 / names.len() as f64, String::new());
    for (row, (name, line)) in names.iter().zip(values).enumerate() {
        let offset = row as f64 * size;
        body += &label(30.0, 24.0 + offset + size / 2.0, "end", "currentColor", name);
        body += &label(36.0 + offset + size / 2.0, 14.0, "middle", "currentColor", name);
        for (column, value) in line.iter().enumerate().take(row) {
            let (x, y, opacity) = (36.0 + column as f64 * size, 20.0 + offset, value / most);
            body += &format!(
                "<rect x='{x:.1}' y='{y:.1}' width='{size:.1}' height='{size:.1}' fill='#2563eb' fill-opacity='{opacity:.2}' \
                 stroke='#8884'><title>{value:.4}</title></rect>"
            );
        }
    }
    figure(title, 424, &body)
}
