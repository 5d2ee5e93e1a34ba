//! The results, as Markdown.

use std::collections::{BTreeMap, BTreeSet};

use super::cases::Case;
use super::plan::contenders;
use super::times::{Cell, Times, mean_ratio, median};

pub fn size_label(bytes: usize) -> String {
    match bytes.trailing_zeros() {
        20.. => format!("{} MiB", bytes >> 20),
        10.. => format!("{} KiB", bytes >> 10),
        _ => format!("{bytes} B"),
    }
}

fn microseconds(time: f64) -> String {
    let decimals = usize::from(time < 100.0) + usize::from(time < 1.0);
    format!("{time:.decimals$}")
}

fn print_row(first: &str, cells: impl IntoIterator<Item = String>) {
    println!("| {first} | {} |", Vec::from_iter(cells).join(" | "));
}

fn print_heading(first: &str, names: Vec<String>) {
    println!();
    let rule = "--:|".repeat(names.len());
    print_row(first, names);
    println!("|---|{rule}");
}

/// One table for the judged cases that have the same conditions. `is_detailed` adds the other cases,
/// and a row for each contender.
pub fn print_times(cases: &[Case], times: &Times, is_detailed: bool) {
    println!("\nEach cell has our µs / the best peer's (the ratio).");
    let mut tables = BTreeMap::<_, Vec<&Case>>::new();
    for case in cases.iter().filter(|it| is_detailed || it.target.is_some()) {
        let key = (case.setting, case.memory, case.operations == ["adamw-step"]);
        tables.entry(key).or_default().push(case);
    }
    for cases in tables.values() {
        let sizes = BTreeSet::from_iter(cases.iter().flat_map(|case| case.sizes.clone()));
        let labels = sizes.iter().copied().map(size_label).collect();
        print_heading(&cases[0].conditions(), labels);
        let mut rows = Vec::<(String, BTreeMap<usize, String>)>::new();
        let mut put = |name: String, size, text| match rows.iter_mut().find(|it| it.0 == name) {
            Some((_, row)) => drop(row.insert(size, text)),
            None => rows.push((name, [(size, text)].into())),
        };
        for case in cases {
            for (&operation, &size) in (case.operations.iter())
                .flat_map(|operation| case.sizes.iter().map(move |size| (operation, size)))
            {
                let cell = times.cell(case, operation, size);
                let [ours, best] = [cell.ours, cell.best_peer].map(microseconds);
                let text = format!("{ours} / {best} ({:.2})", cell.ratio);
                put(operation.into(), size, text);
                for &other in contenders(case, true)[1..].iter().filter(|_| is_detailed) {
                    let time = median(times.of(other, case, operation, size).iter().copied());
                    let name = format!("{operation}, {}", other.name());
                    put(name, size, microseconds(time));
                }
            }
        }
        for (name, mut row) in rows {
            print_row(
                &name,
                sizes.iter().map(|it| row.remove(it).unwrap_or_default()),
            );
        }
    }
}

/// Returns the names of the cases that miss their target or a floor.
pub fn print_verdicts(cases: &[Case], times: &Times) -> Vec<String> {
    let names = ["sizes", "mean ratio", "target", "least ratio", "verdict"];
    print_heading("work", names.map(Into::into).into());
    let mut misses = Vec::new();
    for case in cases {
        let cells = times.cells(case);
        let (mean, ratios) = (mean_ratio(&cells), cells.iter().map(|cell| cell.ratio));
        let is_low = cells.iter().any(Cell::is_under_floor);
        let verdict = match case.target {
            None => "",
            Some(target) if mean < target => "missed",
            Some(_) if is_low => "under a floor",
            Some(_) => "met",
        };
        if !matches!(verdict, "" | "met") {
            misses.push(case.to_string());
        }
        let mut ends = vec![case.sizes[0], case.sizes[case.sizes.len() - 1]];
        ends.dedup();
        let figures = [
            Vec::from_iter(ends.into_iter().map(size_label)).join(" to "),
            format!("{mean:.2}"),
            case.target.map(|it| it.to_string()).unwrap_or_default(),
            format!("{:.2}", ratios.fold(f64::INFINITY, f64::min)),
            verdict.into(),
        ];
        print_row(&case.to_string(), figures);
    }
    misses
}

/// The lines of the chart, as `chart.py` takes them.
pub fn chart_lines(cases: &[Case], times: &Times) -> serde_json::Value {
    let line = |case: &Case| {
        let at = |&size: &usize| {
            let cells = case.operations.iter().map(|it| times.cell(case, it, size));
            mean_ratio(&Vec::from_iter(cells))
        };
        let (name, ratios) = (case.to_string(), Vec::from_iter(case.sizes.iter().map(at)));
        let labels = Vec::from_iter(case.sizes.iter().copied().map(size_label));
        serde_json::json!([name, labels, ratios])
    };
    let judged = cases.iter().filter(|case| case.target.is_some());
    judged.map(line).collect()
}
