//! A command-line flag and an environment variable for each input option.

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use keelstore_core::Result;
use keelstore_formats::InputOptions;

#[derive(Default)]
pub struct InputFlags(Vec<(&'static str, String)>);

impl InputFlags {
    pub fn options(&self) -> Result<InputOptions> {
        let mut options = InputOptions::default();
        self.0.iter().try_for_each(|(name, value)| options.set(name, value).map(drop))?;
        Ok(options)
    }

    /// Returns the options to send to the server. `encoding` is left out, because each piece has
    /// already been converted to UTF-8.
    pub fn for_pieces(&self) -> Vec<(&'static str, String)> {
        self.0.iter().filter(|(name, _)| *name != "encoding").cloned().collect()
    }
}

impl Args for InputFlags {
    fn augment_args(command: Command) -> Command {
        command.args(InputOptions::ALL.map(|option| {
            let long: &str = option.name.replace('_', "-").leak();
            let variable: &str = format!("KEELSTORE_{}", option.name.to_uppercase()).leak();
            let flag = Arg::new(option.name).long(long).env(variable).help(option.about);
            flag.value_name("VALUE").allow_hyphen_values(true).help_heading("Input options")
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for InputFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |name| Some((name, matches.get_one::<String>(name)?.clone()));
        Ok(Self(InputOptions::ALL.iter().filter_map(|option| given(option.name)).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
