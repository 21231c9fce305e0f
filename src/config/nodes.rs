//! A publisher's place in a multi-node job, as it is given or as its launcher says. Nothing is guessed:
//! `auto` with no launcher is an error.

use std::ffi::OsString;

use super::choices::{Number, Place};
use super::expand::Lookup;
use super::settings::Settings;
use super::{launcher, values};
use crate::error::{Error, Kind, Result};

/// The variables in which torchrun, Kubeflow and Slurm give the number of nodes.
const COUNTS: [&str; 4] = ["PET_NNODES", "GROUP_WORLD_SIZE", "SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES"];
/// The variables in which torchrun, Kubeflow, Slurm and an Indexed Job or JobSet give this node's rank.
const RANKS: [&str; 4] = ["PET_NODE_RANK", "GROUP_RANK", "SLURM_NODEID", "JOB_COMPLETION_INDEX"];
const TORCHRUN: [&str; 3] = ["torchrun", "torch.distributed.run", "torch.distributed.launch"];

fn torchrun_flag(command: &[OsString], flag: &str) -> Option<String> {
    TORCHRUN.iter().find_map(|name| launcher::flag(command, name, flag))
}

pub fn place(settings: &Settings, lookup: Lookup, command: &[OsString]) -> Result<Option<Place>> {
    let usage = |fault: String, remedy: &str| Error::new(Kind::Usage, fault).remedy(remedy);
    let resolve = |number, (ours, theirs): (&str, &str), variables: [&str; 4], least| {
        if let Number::Given(given) = number {
            return Ok(given);
        }
        let flag = torchrun_flag(command, theirs);
        let variable = || {
            let set = |name: &&str| Some((name.to_string(), lookup(name).filter(|text| !text.is_empty())?));
            variables.iter().find_map(set)
        };
        let remedy = format!("give {ours} a number");
        let (source, text) =
            flag.map(|text| (format!("torchrun's {theirs}"), text)).or_else(variable).ok_or_else(|| {
                usage(format!("{ours} is auto, and none of {} is set", variables.join(", ")), &remedy)
            })?;
        // torchrun takes MIN:MAX, and a job that changes its size has no fixed shares.
        let fixed =
            text.trim().split_once(':').filter(|(min, max)| min == max).map_or(text.trim(), |(min, _)| min);
        match values::number_or_auto(fixed, least) {
            Ok(Number::Given(given)) => Ok(given),
            _ => Err(usage(format!("{ours} is auto, and {source} is {text:?}"), &remedy)),
        }
    };
    let nodes = resolve(settings.nodes, ("--nodes", "--nnodes"), COUNTS, 1)?;
    if nodes == 1 && settings.node_rank == Number::Auto {
        return Ok(None);
    }
    let rank = resolve(settings.node_rank, ("--node-rank", "--node_rank"), RANKS, 0)?;
    let savers = settings.savers.unwrap_or(nodes);
    if rank >= nodes {
        let remedy = "ranks count from 0; give each node the same --nodes";
        return Err(usage(format!("--node-rank is {rank}, and --nodes is {nodes}"), remedy));
    }
    if savers > nodes {
        return Err(usage(format!("--savers is {savers}, and --nodes is {nodes}"), "leave --savers out"));
    }
    Ok((nodes > 1).then_some(Place { nodes, rank, savers }))
}

pub fn warn_of_hidden_restarts(command: &[OsString]) {
    let restarts = torchrun_flag(command, "--max_restarts");
    if restarts.is_some_and(|most| most != "0") {
        tracing::warn!(
            "torchrun's --max-restarts resumes without a restore, which can mix two saves; set it to 0"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn auto(variables: &[(&str, &str)], line: &str) -> Result<Option<(u32, u32)>> {
        let settings = Settings { nodes: Number::Auto, ..Settings::standard(&[]) };
        let lookup =
            |name: &str| variables.iter().find(|(set, _)| *set == name).map(|(_, text)| text.to_string());
        let command: Vec<_> = line.split(' ').map(OsString::from).collect();
        Ok(place(&settings, &lookup, &command)?.map(|place| (place.nodes, place.rank)))
    }

    #[test]
    fn auto_reads_each_launcher_and_the_innermost_wins() {
        let slurm = [("SLURM_JOB_NUM_NODES", "8"), ("SLURM_STEP_NUM_NODES", "4"), ("SLURM_NODEID", "3")];
        assert_eq!(auto(&slurm, "python train.py").unwrap(), Some((4, 3)));
        assert_eq!(auto(&slurm, "torchrun --nnodes=2:2 --node-rank 1 train.py").unwrap(), Some((2, 1)));
        assert_eq!(
            auto(&[("PET_NNODES", "2"), ("JOB_COMPLETION_INDEX", "1\r\n")], "").unwrap(),
            Some((2, 1))
        );
        assert_eq!(auto(&[("GROUP_WORLD_SIZE", "1")], "").unwrap(), None);
    }

    #[test]
    fn auto_never_guesses() {
        let fault = |variables: &[_], line| auto(variables, line).unwrap_err().to_string();
        assert!(fault(&[("JOB_COMPLETION_INDEX", "1")], "").contains("give --nodes a number"));
        assert!(fault(&[("PET_NNODES", "2")], "").contains("give --node-rank a number"));
        assert!(fault(&[], "torchrun --nnodes 1:4 train.py").contains("\"1:4\""));
        assert!(fault(&[("PET_NNODES", "2"), ("PET_NODE_RANK", "2")], "").contains("count from 0"));
    }
}
