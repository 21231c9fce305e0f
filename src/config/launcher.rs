//! How many ranks the trainer has, by what its launcher says. Some variables count nodes or one node's
//! processes, so each is a lower bound and the highest is taken.

use std::ffi::OsString;

use super::expand::Lookup;

/// The variables in which torchrun, Kubeflow, Open MPI and Slurm give a number of processes or nodes.
const VARIABLES: [&str; 5] =
    ["WORLD_SIZE", "LOCAL_WORLD_SIZE", "PET_NPROC_PER_NODE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// Each launcher with its flag for the number of processes.
const FLAGS: [(&str, &str); 5] = [
    ("torchrun", "--nproc_per_node"),
    ("torch.distributed.run", "--nproc_per_node"),
    ("torch.distributed.launch", "--nproc_per_node"),
    ("accelerate", "--num_processes"),
    ("deepspeed", "--num_gpus"),
];

/// The value that the command gives to a flag of that launcher.
pub fn flag(command: &[OsString], launcher: &str, flag: &str) -> Option<String> {
    let line = command.iter().map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    let words: Vec<_> = line.split([' ', '=']).filter(|word| !word.is_empty()).collect();
    let start = words.iter().position(|word| word.rsplit('/').next() == Some(launcher))?;
    let own: Vec<_> = words[start..].iter().take_while(|word| !word.ends_with(".py")).collect();
    let is_flag = |word: &str| word.replace('-', "_") == flag.replace('-', "_");
    own.windows(2).find(|pair| is_flag(pair[0])).map(|pair| pair[1].to_string())
}

pub fn ranks(lookup: Lookup, command: &[OsString]) -> Option<u64> {
    let from_flag = |(launcher, name)| flag(command, launcher, name);
    let counts = VARIABLES.into_iter().filter_map(lookup).chain(FLAGS.into_iter().filter_map(from_flag));
    counts.filter_map(|count| count.trim().parse().ok()).max().filter(|count| *count > 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(world_size: Option<&str>, line: &str) -> Option<u64> {
        let command: Vec<_> = line.split(' ').map(OsString::from).collect();
        ranks(&|name| world_size.filter(|_| name == "WORLD_SIZE").map(String::from), &command)
    }

    #[test]
    fn the_highest_count_of_variables_and_launcher_flags_wins() {
        assert_eq!(count(Some("2"), "/bin/torchrun --nproc-per-node=8 train.py"), Some(8));
        assert_eq!(count(Some("16"), "accelerate launch --num_processes 8 train.py"), Some(16));
        assert_eq!(count(Some("1"), "torchrun --nproc_per_node gpu train.py"), None);
        assert_eq!(count(None, "deepspeed train.py --num_gpus 4"), None);
        assert_eq!(count(None, "python train.py --num_processes 4"), None);
    }
}
