//! PostgreSQL's functions that Keelstore lacks. A call to one is reported as unsupported, not as
//! the user's mistake.

use crate::postgres_semantics::functions::REGISTRY;

const NAMES: &str = "@@ @? abbrev aclexplode acosd area array_to_tsvector asind atan2d \
    atand bit_count bound_box broadcast cash_words center convert cosd cotd current_query \
    datemultirange daterange diagonal diameter family get_bit get_current_ts_config \
    getdatabaseencoding hashtext height host hostmask int4multirange int4range int8multirange int8range \
    is_normalized isclosed isempty isopen json_to_tsvector jsonb_concat jsonb_contained \
    jsonb_contains jsonb_delete jsonb_delete_path jsonb_exists_all jsonb_exists_any jsonb_set_lax \
    jsonb_to_tsvector line lower_inc lower_inf lseg makeaclitem masklen multirange netmask \
    network normalize npoints nummultirange numnode numrange pclose \
    phraseto_tsquery plainto_tsquery point polygon popen querytree radius range_agg \
    range_intersect_agg range_merge row_security_active set_bit set_byte set_masklen \
    setseed setweight sind slope strip tand timeofday to_ascii to_tsquery to_tsvector \
    tsmultirange tsquery_phrase tsrange tstzmultirange tstzrange unistr upper_inc upper_inf \
    websearch_to_tsquery width";

/// The name prefixes of whole families of missing functions.
const FAMILIES: &str = "enum_ has_ inet_ json_populate_ jsonb_path_ jsonb_populate_ lo_ pg_ to_reg \
    ts_ txid_ xml xpath";

pub(super) fn is_only_in_postgresql(name: &str) -> bool {
    let is_known = NAMES.split(' ').any(|own| own == name)
        || FAMILIES.split(' ').any(|start| name.starts_with(start));
    is_known && REGISTRY.named(name).next().is_none()
}
