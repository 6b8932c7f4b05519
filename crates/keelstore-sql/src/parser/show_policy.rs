//! Writes a policy as SQL.

use keelstore_catalog::EVERYONE;
use keelstore_core::{Condition, Policy, TableDefinition};

use super::spelling::show_name;

/// The expression, in a form that has its meaning even if the table or a column has been renamed since.
pub(crate) fn show_condition(
    condition: &Condition,
    (table, own): (&TableDefinition, &str),
) -> String {
    let now = |id| table.place_of(id).map(|place| &table.columns[place].name);
    let has_old_name = condition.table_name != own
        && condition.text.contains(&format!("{}.", show_name(&condition.table_name)));
    if !has_old_name
        && condition.inputs.iter().all(|(name, id)| now(*id).is_none_or(|now| now == name))
    {
        return condition.text.clone();
    }
    let renamed = condition
        .inputs
        .iter()
        .filter_map(|(name, id)| Some(format!("{} AS {}", show_name(now(*id)?), show_name(name))));
    let (columns, table) = (Vec::from_iter(renamed).join(", "), show_name(&condition.table_name));
    format!("(SELECT {} FROM (SELECT {columns}) AS {table})", condition.text)
}

/// `own` is the table's name in its schema, and `shown` is how the statement names it.
pub(crate) fn show_policy(policy: &Policy, table: (&TableDefinition, &str), shown: &str) -> String {
    let role = |name: &String| if name == EVERYONE { "PUBLIC".to_owned() } else { show_name(name) };
    let clause = |words: &str, own: &Option<Condition>| {
        own.as_ref()
            .map(|it| format!(" {words} ({})", show_condition(it, table)))
            .unwrap_or_default()
    };
    format!(
        "CREATE POLICY {} ON {shown}{}{} TO {}{}{}",
        show_name(&policy.name),
        if policy.is_restrictive { " AS RESTRICTIVE" } else { "" },
        policy.command.map(|it| format!(" FOR {it}")).unwrap_or_default(),
        Vec::from_iter(policy.roles.iter().map(role)).join(", "),
        clause("USING", &policy.using),
        clause("WITH CHECK", &policy.check),
    )
}
