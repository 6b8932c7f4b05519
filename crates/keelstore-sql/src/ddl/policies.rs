//! CREATE, ALTER and DROP POLICY, and what other statements owe to policies.

use std::collections::BTreeSet;
use std::sync::Arc;

use keelstore_catalog::{EVERYONE, temporary_owner};
use keelstore_core::{
    Command, Condition, Error, ErrorKind, Policy, Result, SqlState, TableDefinition,
};
use keelstore_engine::{Names, Table, Transaction};

use super::dependencies::{dependent_views, named_by, qualified};
use super::users::existing_roles;
use crate::common::error::unless;
use crate::parser::{Named, PolicyClauses, PolicyEdit, PolicyStatement, show_name};
use crate::planner::query::Planner;

/// The policies are in each of the table's checkpoints, and each statement binds those of its role.
const POLICIES_MAX: usize = 256;
const CONDITION_BYTES_MAX: usize = 16 << 10;
const AS_QUERY: &str = "SELECT ";

pub(crate) fn check_can_have_policies(table: &Table) -> Result<()> {
    match table.schema().materializes.is_some() || temporary_owner(table.name()).is_some() {
        true => Err(SqlState::WrongObjectType
            .error("a materialized view or a temporary table cannot have row-level security")),
        false => Ok(()),
    }
}

fn condition(planner: &Planner, table: &Arc<Table>, text: &str) -> Result<Condition> {
    if text.len() > CONDITION_BYTES_MAX {
        return Err(Error::past_limit("a policy's expression is past the limit of 16 KiB"));
    }
    let mut condition = Condition {
        text: qualified(planner.path(), &format!("{AS_QUERY}{text}"))?.split_off(AS_QUERY.len()),
        zone: planner.context.zone.name().to_owned(),
        table_name: planner.path().defined.objects.split(table.name()).1.to_owned(),
        inputs: Vec::new(),
    };
    let settled = planner.binder().settle_condition(table, &mut condition);
    settled.map(|()| condition).map_err(|error| Error { position: None, ..error })
}

fn set_clauses(
    planner: &Planner,
    work: &mut Transaction,
    (table, policy): (&Arc<Table>, &mut Policy),
    PolicyClauses { roles, using, check }: PolicyClauses,
) -> Result<()> {
    match (policy.command, &using, &check) {
        (Some(Command::Insert), Some(_), _) => {
            return Err(SqlState::SyntaxError.error("a policy for INSERT takes only WITH CHECK"));
        }
        (Some(command @ (Command::Select | Command::Delete)), _, Some(_)) => {
            return Err(
                SqlState::SyntaxError.error(format!("a policy for {command} takes no WITH CHECK"))
            );
        }
        _ => {}
    }
    if let Some(roles) = roles {
        policy.roles = existing_roles(&planner.names.client, work, &roles)?;
    }
    for (own, text) in [(&mut policy.using, using), (&mut policy.check, check)] {
        if let Some(text) = text {
            *own = Some(condition(planner, table, &text)?);
        }
    }
    Ok(())
}

pub(crate) async fn run(
    planner: &Planner,
    work: &mut Transaction,
    statement: PolicyStatement,
) -> Result<()> {
    let PolicyStatement { name, table, edit } = statement;
    let if_exists = matches!(edit, PolicyEdit::Drop { if_exists: true });
    let table = match planner.path().table(&table) {
        Ok(table) => table,
        Err(error) => return unless(if_exists, ErrorKind::NotFound, Err(error)),
    };
    check_can_have_policies(&table)?;
    let mut definition = table.schema().definition().clone();
    let policies = &mut definition.row_security.policies;
    let place = policies.iter().position(|it| it.name == name);
    match (edit, place) {
        (PolicyEdit::Create { .. }, Some(_)) => return Err(Error::already_exists("policy", &name)),
        (PolicyEdit::Create { .. }, _) if policies.len() == POLICIES_MAX || name.len() > 255 => {
            return Err(Error::past_limit(format!(
                "a table takes {POLICIES_MAX} policies, with short names"
            )));
        }
        (PolicyEdit::Create { is_restrictive, command, clauses }, None) => {
            let roles = vec![EVERYONE.to_owned()];
            let policy = policies.push_mut(Policy {
                name,
                command,
                is_restrictive,
                roles,
                using: None,
                check: None,
            });
            set_clauses(planner, work, (&table, policy), clauses)?;
        }
        (_, None) => {
            return unless(if_exists, ErrorKind::NotFound, Err(Error::not_found("policy", &name)));
        }
        (PolicyEdit::Alter(clauses), Some(place)) => {
            set_clauses(planner, work, (&table, &mut policies[place]), clauses)?
        }
        (PolicyEdit::Rename(to), _) if policies.iter().any(|it| it.name == to) => {
            return Err(Error::already_exists("policy", &to));
        }
        (PolicyEdit::Rename(to), Some(place)) => policies[place].name = to,
        (PolicyEdit::Drop { .. }, Some(place)) => _ = policies.remove(place),
    }
    work.alter_table(&table, definition).await
}

/// Keeps, in each table that can be altered, the policies for which `keep` is true. It may change them.
async fn retain(
    work: &mut Transaction,
    mut keep: impl FnMut(&Table, &mut Policy) -> Result<bool>,
) -> Result<()> {
    for table in work.names()?.tables.values() {
        let (before, mut kept) = (&table.schema().row_security.policies, Vec::new());
        for mut policy in before.iter().filter(|_| !table.schema().read_only).cloned() {
            kept.extend(keep(table, &mut policy)?.then_some(policy));
        }
        if kept != *before && !table.schema().read_only {
            let mut definition = table.schema().definition().clone();
            definition.row_security.policies = kept;
            work.alter_table(table, definition).await?;
        }
    }
    Ok(())
}

/// A policy that is left without a role is dropped.
pub(super) async fn remove_roles(work: &mut Transaction, roles: &[String]) -> Result<()> {
    retain(work, |_, policy| {
        policy.roles.retain(|role| !roles.contains(role));
        Ok(!policy.roles.is_empty())
    })
    .await
}

/// Fails if a policy's subquery names a column of this table.
pub(super) fn check_unread(defined: &Arc<Names>, read: &str, column: &str) -> Result<()> {
    let shown = format!(".{}", show_name(column)).to_lowercase();
    let reads = |condition: &Condition| {
        let text = condition.text.to_lowercase();
        let goes_on = |rest: &str| rest.starts_with(|it: char| it.is_alphanumeric() || it == '_');
        text.split(&shown).skip(1).any(|rest| !goes_on(rest))
            && named_by(defined, &format!("{AS_QUERY}{}", condition.text))
                .iter()
                .any(|it| it.1 == read)
    };
    for table in defined.tables.values() {
        let mut policies = table.schema().row_security.policies.iter();
        if let Some(policy) = policies.find(|it| it.conditions().any(reads)) {
            return Err(SqlState::DependentObjectsStillExist.error(format!(
                "policy {:?} of table {:?} reads column {column:?}; drop that policy first",
                policy.name,
                table.name()
            )));
        }
    }
    Ok(())
}

/// Makes the refreshed views remember that a table with policies has lost its name, which another table may take.
async fn orphan_refreshed(
    defined: &Names,
    work: &mut Transaction,
    relations: &BTreeSet<String>,
) -> Result<()> {
    let is_lost = |name: &mut String| {
        relations.contains(name)
            && defined.tables.get(name).is_some_and(|it| it.schema().row_security.is_enabled)
    };
    for (table, view) in
        work.names()?.refreshed_views().filter(|it| !relations.contains(it.0.name()))
    {
        let mut next = view.clone();
        next.read_from.iter_mut().for_each(|it| drop(it.take_if(is_lost)));
        if next != *view {
            let definition =
                TableDefinition { materializes: Some(next), ..table.schema().definition().clone() };
            work.alter_table(table, definition).await?;
        }
    }
    Ok(())
}

/// Call it before tables or views lose their names. A policy finds them by name, so whoever took such a name next would
/// decide what the policy admits. With `cascade`, the policies that read them are dropped. The refreshed views that have
/// read them are marked too; see [`orphan_refreshed`].
pub(crate) async fn release(
    defined: &Arc<Names>,
    work: &mut Transaction,
    relations: &BTreeSet<String>,
    cascade: bool,
) -> Result<()> {
    orphan_refreshed(defined, work, relations).await?;
    let mut readers = None;
    retain(work, |table, policy| {
        let named =
            policy.conditions().flat_map(|it| named_by(defined, &format!("{AS_QUERY}{}", it.text)));
        for (_, name) in named.filter(|it| it.0 != Named::Type && !relations.contains(table.name()))
        {
            let readers = readers
                .get_or_insert_with(|| dependent_views(defined, relations, &BTreeSet::new()));
            match relations.contains(&name) || readers.contains(&name) {
                false => {}
                true if cascade => return Ok(false),
                true => {
                    return Err(SqlState::DependentObjectsStillExist.error(format!(
                        "policy {:?} of table {:?} reads {name:?}; drop that policy first",
                        policy.name,
                        table.name()
                    )));
                }
            }
        }
        Ok(true)
    })
    .await
}
