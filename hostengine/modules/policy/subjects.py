"""An episode's subject is the text by which it knows its entity.

For a GPU that is the UUID, so that a new card does not inherit what is owed to the old one in its slot. A card that
has never been opened has only its bus id. Any other entity goes by its path, and so does the node itself.
"""

from hostengine.core.definitions import BUILT_IN_GROUPS, Definitions
from hostengine.core.description import Description
from hostengine.core.entity import GPU, Entity, State, is_path
from hostengine.core.instances import uuid_in
from hostengine.core.node import Node
from hostengine.modules.policy.stored import POLICIES, Episode

THE_NODE = Entity("node", "")  # It stands for the owner of the incidents that no entity has.


def describe(node: Node, entity: Entity) -> Description:
    if entity == THE_NODE:
        return Description(entity, "node", "the node", None, State.OK, None, node.boot_id)
    return node.describe(entity)


def subject_of(node: Node, entity: Entity) -> str:
    if entity.kind == GPU:
        return node.occupant(entity.key) or entity.key
    return entity.path


def find_attached(node: Node, subject: str) -> Description | None:
    for entity in (THE_NODE, *node.present):
        if entity == entity.device and subject_of(node, entity) == subject:
            return describe(node, entity)
    return None


def find_known(node: Node, subject: str) -> Description | None:
    """It may be detached."""
    return find_attached(node, subject) or next((known for known in node.known if known.member == subject), None)


def is_declared(definitions: Definitions, episode: Episode, counting_detached: bool = False) -> bool:
    """Whether a policy still has this condition for this entity, which need not be attached for that."""
    policy = definitions.rows(POLICIES).get(episode.group)
    if not policy or episode.condition not in policy.conditions:
        return False
    if episode.group in BUILT_IN_GROUPS:
        return True
    if not episode.condition.is_on_fields and is_path(episode.subject):  # These cover more than the members.
        return True
    group = definitions.group(episode.group)
    members = group.members
    if counting_detached:
        members += group.removed
    return episode.subject in (member if is_path(member) else uuid_in(member) for member in members)
